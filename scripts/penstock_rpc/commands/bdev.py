"""Commands for bdevs of any type, and the arguments that several types share."""

from penstock_rpc.table import (
    Command,
    arg,
    as_json,
    byte_count,
    comma_list,
    flag,
    opt,
    positive_byte_count,
    toggle,
)

NAME = arg("name", "the bdev's name")
UUID = opt("-u --uuid", "the bdev's UUID")
BLOCK_SIZE = arg("block_size", "the block size in bytes", positive_byte_count)
PHYSICAL_BLOCK_SIZE = opt(
    "-p --physical-block-size", "the physical block size in bytes", byte_count
)

# The daemon refuses these by name, which tells the user more than "unrecognized arguments" would.
PROTECTION = (
    opt("-m --md-size", "metadata bytes per block; only 0 is supported", int),
    opt("-t --dif-type", "the type of protection information; only 0 is supported", int),
    flag("-d --dif-is-head-of-md", "not supported"),
    opt("-f --dif-pi-format", "the format of protection information; only 0 is supported", int),
)

RESET_MODES = ("all", "maxmin", "error", "none")

COMMANDS = [
    Command(
        "bdev_get_bdevs",
        "List the bdevs.",
        opt("-b --name", "only this bdev"),
        opt("-t --timeout-ms", "wait this long for it to appear", int, param="timeout"),
        show=as_json,
    ),
    Command(
        "bdev_get_iostat",
        "Show I/O counters.",
        opt("-b", "only this bdev", param="name"),
        opt("--names", "only these bdevs, comma-separated", comma_list),
        flag("-c --per-channel", "show one bdev's counters for each reactor"),
        opt("--reset-mode", "the counters to reset afterwards", choices=RESET_MODES),
        show=as_json,
    ),
    Command(
        "bdev_reset_iostat",
        "Reset I/O counters.",
        opt("-b --name", "only this bdev's"),
        opt("-m --mode", "the counters to reset (default: all)", choices=RESET_MODES),
    ),
    Command(
        "bdev_set_options",
        "Set the bdev layer's options, before framework_start_init.",
        toggle("--auto-examine", "examine each new bdev", param="bdev_auto_examine"),
        opt("-p --bdev-io-pool-size", "ignored", int),
        opt("-c --bdev-io-cache-size", "ignored", int),
        opt("--iobuf-small-cache-size", "ignored", int),
        opt("--iobuf-large-cache-size", "ignored", int),
    ),
    Command(
        "bdev_examine",
        "Look on a bdev for bdevs to build on it.",
        opt("-b --name", "the bdev", required=True),
    ),
    Command(
        "bdev_skip_examine",
        "Keep a guest's disk from being searched for a volume store.",
        opt("-b --name", "the bdev, which need not exist yet", required=True),
    ),
    Command("bdev_wait_for_examine", "Wait until no bdev is being examined."),
]
