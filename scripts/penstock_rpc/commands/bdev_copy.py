"""Copying one bdev onto another."""

from penstock_rpc.table import Command, arg

COMMANDS = [
    Command(
        "bdev_copy",
        "Copy a whole bdev onto another. Allow it the time, with rpc.py's -t.",
        arg("src_name", "the bdev to read"),
        arg("dst_name", "the bdev to overwrite"),
    ),
]
