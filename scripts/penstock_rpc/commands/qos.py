"""Rate limits and latency histograms."""

from penstock_rpc.commands.bdev import NAME
from penstock_rpc.table import (
    Command,
    arg,
    as_json,
    mebibytes,
    opt,
    toggle,
)

GROUP = arg("name", "the group's name")
LIMITS = (
    opt("--rw-ios-per-sec", "reads and writes a second; 0 for no limit", int),
    opt("--rw-mbytes-per-sec", "MiB read and written a second; 0 for no limit", mebibytes),
    opt("--r-mbytes-per-sec", "MiB read a second; 0 for no limit", mebibytes),
    opt("--w-mbytes-per-sec", "MiB written a second; 0 for no limit", mebibytes),
    opt("--burst-ms", "how many milliseconds of unused allowance are saved up", int),
)


def number_list(text: str) -> list[int]:
    return [int(word) for word in text.split(",")]


COMMANDS = [
    Command(
        "bdev_set_qos_limit",
        "Limit a bdev's reads and writes.",
        NAME,
        *LIMITS,
        opt("--group", "a QoS group, whose limits it shares as well; '' to leave it"),
    ),
    Command("bdev_set_qos_group", "Create or change limits that bdevs share.", GROUP, *LIMITS),
    Command("bdev_delete_qos_group", "Delete a QoS group that has no bdev.", GROUP),
    Command("bdev_get_qos_groups", "List the QoS groups.", show=as_json),
    Command(
        "bdev_enable_histogram",
        "Start or stop counting a bdev's latencies.",
        NAME,
        toggle("--histogram", "count them", param="enable", required=True),
        opt("-o --opc", "only read, write, flush, unmap or write_zeroes"),
        opt("--granularity", "each doubling of latency has 2^GRANULARITY buckets", int),
        opt("--min-nsec", "below this, buckets get no narrower", int),
        opt("--max-nsec", "the longest latency to tell apart", int),
    ),
    Command("bdev_get_histogram", "Show a bdev's latency histogram.", NAME, show=as_json),
    Command(
        "bdev_get_histogram_borders",
        "Count a bdev's requests that took less than each border.",
        NAME,
        opt("--borders", "microseconds, ascending, comma-separated", number_list, required=True),
        show=as_json,
    ),
]
