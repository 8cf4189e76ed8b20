"""Bdevs with 512-byte sectors on a base with larger blocks."""

from penstock_rpc.table import Command, arg, as_text, force

COMMANDS = [
    Command(
        "bdev_512e_create",
        "Stack a bdev with 512-byte sectors on one with larger blocks.",
        arg("base_bdev_name", "the base bdev"),
        arg("name", "the new bdev's name"),
        show=as_text,
    ),
    Command(
        "bdev_512e_delete",
        "Delete a 512e bdev.",
        arg("name", "the 512e bdev"),
        force("even while a controller serves it"),
    ),
]
