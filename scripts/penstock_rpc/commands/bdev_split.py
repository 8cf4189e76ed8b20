"""Split bdevs, which are equal parts of another."""

from penstock_rpc.table import Command, arg, as_words, byte_count, force, mebibytes, opt

BASE = arg("base_bdev", "the bdev that is split")

COMMANDS = [
    Command(
        "bdev_split_create",
        "Split a bdev into equal parts.",
        BASE,
        arg("split_count", "the number of parts", int),
        opt("-s --split-size-mb", "each part's size in MiB (default: an equal share)", mebibytes),
        opt("--split-size-bytes", "the same in bytes", byte_count),
        show=as_words,
    ),
    Command(
        "bdev_split_delete",
        "Delete the parts of a split bdev.",
        BASE,
        force("even while a controller serves a part"),
    ),
]
