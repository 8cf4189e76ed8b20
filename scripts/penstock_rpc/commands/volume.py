"""Chores with volumes, each of which takes many calls."""

import importlib
from collections.abc import Callable

from penstock_rpc.client import Client, Params
from penstock_rpc.listing import volume_table
from penstock_rpc.table import Command, arg, flag, force, opt, positive_int


def _chore(name: str) -> Callable[[Client, Params], None]:
    """Loaded on use, or it would slow the start of every other command."""

    def run(client: Client, params: Params) -> None:
        getattr(importlib.import_module("penstock_rpc.chores"), name)(client, params)

    return run


def _list(client: Client, params: Params) -> None:
    print(volume_table(client, params.get("lvs_name")), flush=True)


NEW_VOLUME = arg("volume", "the new volume, as store/volume")
FORCE = force("try even if the store seems to lack the room")

COMMANDS = [
    Command(
        "volume_list",
        "Show stores, volumes and snapshots, with their space and their guests.",
        opt("-l --lvs-name", "only this store"),
        run=_list,
    ),
    Command(
        "volume_import",
        "Make a new thin volume from a raw or qcow2 image.",
        arg("image", "a file or a block device"),
        NEW_VOLUME,
        opt(
            "-f --format",
            "the image's format (default: by its first bytes)",
            choices=("raw", "qcow2"),
        ),
        FORCE,
        run=_chore("import_image"),
    ),
    Command(
        "volume_backup",
        "Back volumes up to qcow2: whole at first, and then what has changed.",
        arg("folder", "where the backups are kept"),
        arg("volumes", "store/volume; several are taken at one instant", repeat=True),
        flag("--full", "take a whole backup, which begins a new chain"),
        opt("--keep", "delete the backups that the newest KEEP do not need", positive_int),
        opt("--freeze", "a shell command to run just before the snapshot"),
        opt("--thaw", "one to run just after it, or after a failure to take it"),
        run=_chore("backup"),
    ),
    Command(
        "volume_restore",
        "Make a new thin volume from a backup.",
        arg("backup", "a file that volume_backup wrote"),
        NEW_VOLUME,
        FORCE,
        run=_chore("restore"),
    ),
]
