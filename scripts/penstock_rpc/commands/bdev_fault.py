"""Bdevs that inject errors or add latency."""

from penstock_rpc.table import Command, arg, as_text, force, opt

ERROR_BDEV = arg("name", "the error bdev")


COMMANDS = [
    Command(
        "bdev_error_create",
        "Stack EE_<base>, into which errors can be injected, on a bdev.",
        arg("base_name", "the base bdev"),
        opt("--uuid", "the new bdev's UUID"),
        show=as_text,
    ),
    Command(
        "bdev_error_delete",
        "Delete an error bdev.",
        ERROR_BDEV,
        force("even while a controller serves it"),
    ),
    Command(
        "bdev_error_inject_error",
        "Fail, hold or corrupt the next requests of a type.",
        ERROR_BDEV,
        arg("io_type", "which", choices=["clear", "read", "write", "unmap", "flush", "all"]),
        arg(
            "error_type",
            "what happens",
            choices=["failure", "nvme_failure", "pending", "corrupt_data", "nomem"],
        ),
        opt("--nvme-sct", "ignored", int),
        opt("--nvme-sc", "ignored", int),
        opt("-n --num", "how many requests", int),
        opt("-q --queue-depth", "only while this many others are out", int),
        opt("-o --corrupt-offset", "the byte of each request to corrupt", int),
        opt("-v --corrupt-value", "what that byte is XORed with", int),
    ),
    Command("bdev_error_resume_pending", "Let held requests go on.", ERROR_BDEV),
    Command(
        "bdev_delay_create",
        "Stack a bdev that adds latency on another. Times are in microseconds.",
        opt("-b --base-bdev-name", "the base bdev", required=True),
        opt("-d --name", "the new bdev's name", required=True),
        opt("-u --uuid", "the new bdev's UUID"),
        opt("-r --avg-read-latency", "for most reads", int, required=True),
        opt("-w --avg-write-latency", "for most writes", int, required=True),
        opt(
            "-t --nine-nine-read-latency",
            "for one read in 100",
            int,
            param="p99_read_latency",
            required=True,
        ),
        opt(
            "-n --nine-nine-write-latency",
            "for one write in 100",
            int,
            param="p99_write_latency",
            required=True,
        ),
        show=as_text,
    ),
    Command(
        "bdev_delay_delete",
        "Delete a delay bdev.",
        arg("name", "the delay bdev"),
        force("even while a controller serves it"),
    ),
    Command(
        "bdev_delay_update_latency",
        "Change one of a delay bdev's latencies.",
        arg("delay_bdev_name", "the delay bdev"),
        arg("latency_type", "which", choices=["avg_read", "avg_write", "p99_read", "p99_write"]),
        arg("latency_us", "in microseconds", int),
        show=as_text,
    ),
]
