"""Malloc bdevs, which keep their data in memory."""

from penstock_rpc.commands.bdev import BLOCK_SIZE, NAME, PHYSICAL_BLOCK_SIZE, PROTECTION, UUID
from penstock_rpc.table import (
    Command,
    arg,
    as_text,
    flag,
    force,
    fractional_mebibytes,
    opt,
    total_size_to_blocks,
)

COMMANDS = [
    Command(
        "bdev_malloc_create",
        "Create a bdev in memory.",
        arg("total_size", "the size in MiB; it may have a fraction", fractional_mebibytes),
        BLOCK_SIZE,
        opt("-b --name", "the bdev's name (default: Malloc and a number)"),
        UUID,
        PHYSICAL_BLOCK_SIZE,
        opt("-o --optimal-io-boundary", "ignored", int),
        opt("-n --numa-id", "the NUMA node of the memory; -1 for any", int),
        *PROTECTION,
        flag("-i --md-interleave", "ignored: there is no metadata"),
        convert=total_size_to_blocks,
        show=as_text,
    ),
    Command(
        "bdev_malloc_delete",
        "Delete a malloc bdev and its data.",
        NAME,
        force("even while a controller serves it"),
    ),
]
