"""Null bdevs, which keep nothing."""

from penstock_rpc.commands.bdev import BLOCK_SIZE, NAME, PHYSICAL_BLOCK_SIZE, PROTECTION, UUID
from penstock_rpc.table import (
    Command,
    arg,
    as_text,
    force,
    mebibytes,
    opt,
    total_size_to_blocks,
)

COMMANDS = [
    Command(
        "bdev_null_create",
        "Create a bdev that discards what is written.",
        NAME,
        arg("total_size", "the size in MiB", mebibytes),
        BLOCK_SIZE,
        UUID,
        PHYSICAL_BLOCK_SIZE,
        opt("-a --preferred-write-alignment", "ignored", int),
        opt("-g --preferred-write-granularity", "ignored", int),
        opt("-s --optimal-write-size", "ignored", int),
        opt("-c --preferred-unmap-alignment", "ignored", int),
        opt("-r --preferred-unmap-granularity", "ignored", int),
        *PROTECTION,
        convert=total_size_to_blocks,
        show=as_text,
    ),
    Command(
        "bdev_null_resize",
        "Resize a null bdev.",
        NAME,
        arg("new_size", "the new size in MiB", mebibytes),
        show=as_text,
    ),
    Command(
        "bdev_null_delete", "Delete a null bdev.", NAME, force("even while a controller serves it")
    ),
]
