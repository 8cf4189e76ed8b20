"""File bdevs, which answer to both bdev_uring_* and bdev_aio_*."""

from penstock_rpc.commands.bdev import NAME, UUID
from penstock_rpc.table import (
    Argument,
    Command,
    arg,
    as_text,
    byte_count,
    flag,
    force,
)


def _commands(prefix: str, *options: Argument) -> list[Command]:
    return [
        Command(
            f"{prefix}_create",
            "Create a bdev on a raw image or block device.",
            arg("filename", "the path, as the daemon sees it"),
            NAME,
            arg(
                "block_size",
                "the block size in bytes (default: detected)",
                byte_count,
                optional=True,
            ),
            UUID,
            flag("-r --readonly", "open the file for reading only"),
            *options,
            force("even on another bdev's file, or on an image that is not raw"),
            show=as_text,
        ),
        Command(f"{prefix}_rescan", "Follow a change in the file's size.", NAME, show=as_text),
        Command(
            f"{prefix}_delete",
            "Delete a file bdev. The file stays.",
            NAME,
            force("even while a controller serves it"),
        ),
    ]


COMMANDS = [
    *_commands("bdev_uring"),
    *_commands(
        "bdev_aio",
        flag("--fallocate", "ignored: unmap and write zeroes always work"),
        flag("--no-wait", "ignored", param="nowait"),
    ),
    Command("bdev_clear_flush_failure", "Let a file bdev's flushes succeed again.", NAME),
]
