"""Volume stores, and their volumes, snapshots and clones."""

import argparse

from penstock_rpc.table import (
    JOB_RATE,
    Argument,
    Command,
    arg,
    as_json,
    as_text,
    as_words,
    byte_count,
    flag,
    force,
    mebibytes,
    opt,
)

VOLUME_HELP = "the volume's UUID, or store/volume"
VOLUME = arg("name", VOLUME_HELP)
SIZE = arg("size_in_mib", "the size in MiB, rounded up to whole clusters", mebibytes)
CLONE_NAME = arg("clone_name", "the clone's name")
STORE_NAME = opt("-l --lvs-name", "the store's name")
STORE = (opt("-u --uuid", "the store's UUID"), STORE_NAME)


def volume_and_snapshot(text: str) -> dict[str, str]:
    volume, equals, snapshot = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"must be VOLUME=SNAPSHOT, not {text}")
    return {"lvol_name": volume, "snapshot_name": snapshot}


COMMANDS = [
    Command(
        "bdev_lvol_create_lvstore",
        "Create a volume store on a bdev.",
        arg("bdev_name", "the base bdev"),
        arg("lvs_name", "the store's name"),
        opt("-c --cluster-sz", "the unit of allocation in bytes (default: 1 MiB)", byte_count),
        opt("--clear-method", "for space that comes free: unmap (default), none or write_zeroes"),
        force("overwrite another store, a file system or a partition table"),
        opt(
            "-m --md-pages-per-cluster-ratio",
            "ignored",
            int,
            param="num_md_pages_per_cluster_ratio",
        ),
        opt("-s --md-page-size", "ignored", int),
        show=as_text,
    ),
    Command(
        "bdev_lvol_take_lvstore",
        "Open a volume store whose daemon has stopped, or whose host has died.",
        arg("bdev_name", "the base bdev"),
        show=as_text,
    ),
    Command(
        "bdev_lvol_rename_lvstore",
        "Rename a volume store.",
        arg("old_name", "the store's name"),
        arg("new_name", "its new name"),
    ),
    Command(
        "bdev_lvol_grow_lvstore",
        "Grow a store to the size of its base.",
        *STORE,
        flag("--must-grow", "fail where there is nothing to gain"),
        show=as_json,
    ),
    Command(
        "bdev_lvol_set_space_timeout",
        "Set for how long a guest's write waits when a store has no space.",
        arg("timeout_sec", "in seconds; 0 for not at all, -1 for the daemon's default", int),
        *STORE,
    ),
    Command("bdev_lvol_revive_lvstore", "Make a store that has failed writable again.", *STORE),
    Command(
        "bdev_lvol_delete_lvstore",
        "Destroy a volume store and all of its data.",
        *STORE,
        force("even while a controller serves a volume"),
    ),
    Command("bdev_lvol_get_lvstores", "List volume stores.", *STORE, show=as_json),
    Command(
        "bdev_lvol_create",
        "Create a volume.",
        arg("lvol_name", "the volume's name"),
        SIZE,
        *STORE,
        flag("-t --thin-provision", "take space only as it is written"),
        opt("-c --clear-method", "ignored"),
        show=as_text,
    ),
    Command(
        "bdev_lvol_snapshot",
        "Take a snapshot of a volume.",
        arg("lvol_name", VOLUME_HELP),
        arg("snapshot_name", "the snapshot's name"),
        show=as_text,
    ),
    Command(
        "bdev_lvol_snapshot_group",
        "Take snapshots of several volumes of a store at one instant.",
        Argument(
            "volume=snapshot",
            "a volume's UUID or store/volume, and its snapshot's name",
            "snapshots",
            type=volume_and_snapshot,
            nargs="+",
        ),
        show=as_words,
    ),
    Command(
        "bdev_lvol_clone",
        "Create a thin volume with a snapshot's contents.",
        arg("snapshot_name", "the snapshot's UUID, or store/snapshot"),
        CLONE_NAME,
        show=as_text,
    ),
    Command(
        "bdev_lvol_clone_bdev",
        "Create a thin volume with the contents of a bdev outside the store.",
        arg("bdev", "the external snapshot"),
        arg("lvs_name", "the store's name"),
        CLONE_NAME,
        show=as_text,
    ),
    Command(
        "bdev_lvol_rename",
        "Rename a volume.",
        arg("old_name", VOLUME_HELP),
        arg("new_name", "its new name, without the store's"),
    ),
    Command("bdev_lvol_resize", "Resize a volume.", VOLUME, SIZE, force("even to a smaller size")),
    Command(
        "bdev_lvol_set_read_only",
        "Make a volume read-only for good.",
        VOLUME,
        force("even while a controller serves it"),
    ),
    Command(
        "bdev_lvol_inflate", "Make a volume thick and independent.", VOLUME, JOB_RATE, is_job=True
    ),
    Command(
        "bdev_lvol_decouple_parent",
        "Make a volume independent of its parent.",
        VOLUME,
        JOB_RATE,
        is_job=True,
    ),
    Command(
        "bdev_lvol_start_stream",
        "Begin to copy an external snapshot into its clone, and print the job's id.",
        VOLUME,
        JOB_RATE,
        show=as_json,
        begins_job=True,
    ),
    Command(
        "bdev_lvol_start_shallow_copy",
        "Begin to copy a snapshot's own clusters onto a bdev.",
        arg("src_lvol_name", "the snapshot's UUID, or store/snapshot"),
        arg("dst_bdev_name", "the bdev to write"),
        JOB_RATE,
        force("even onto a bdev that holds data"),
        show=as_json,
    ),
    Command(
        "bdev_lvol_check_shallow_copy",
        "Show how far a shallow copy has come.",
        arg("operation_id", "what its start printed", int),
        show=as_json,
    ),
    Command(
        "bdev_lvol_set_parent",
        "Make a volume a clone of a snapshot. It keeps its own clusters.",
        arg("lvol_name", VOLUME_HELP),
        arg("parent_name", "the snapshot's UUID, or store/snapshot"),
        force("even while a controller serves it or a descendant"),
    ),
    Command(
        "bdev_lvol_set_parent_bdev",
        "Make a volume a clone of a bdev outside the store. It keeps its own clusters.",
        arg("lvol_name", VOLUME_HELP),
        arg("parent_name", "the external snapshot"),
        force("even while a controller serves it or a descendant"),
    ),
    Command(
        "bdev_lvol_delete",
        "Delete a volume or a snapshot.",
        VOLUME,
        force("even while a controller serves it"),
    ),
    Command(
        "bdev_lvol_wait_for_deletion",
        "Wait for the merges that follow a snapshot's deletion.",
        arg("uuid", "the UUID that the snapshot had"),
    ),
    Command(
        "bdev_lvol_revert",
        "Replace a volume's contents with a snapshot's.",
        arg("lvol_name", VOLUME_HELP),
        arg("snapshot_name", "the snapshot's UUID, or store/snapshot"),
        force("even while a controller serves it"),
    ),
    Command(
        "bdev_lvol_get_lvols",
        "List volumes and their usage.",
        opt("-u --lvs-uuid", "the store's UUID"),
        STORE_NAME,
        show=as_json,
    ),
    Command(
        "bdev_lvol_get_changed_ranges",
        "List the byte ranges in which a snapshot may differ from another.",
        arg("name", "the later snapshot"),
        opt("-s --since", "the earlier one (default: a volume of zeros)"),
        opt("-o --offset", "where to begin, in bytes", byte_count),
        opt("-n --max-ranges", "the most to list (default: 1024)", int),
        show=as_json,
    ),
]
