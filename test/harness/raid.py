"""Shorthand for tests of arrays. The array is ARRAY, and its legs lie in files."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from harness.blk import BlkDisk, attach_blk
from harness.daemon import Daemon
from harness.memory import MIB
from harness.serving import create_bdev, image_path, serve_blk
from harness.wait import wait_until

ARRAY = "r"
DATA_BYTES = 8 * MIB
SUPERBLOCK_AREA = MIB


def open_leg(daemon: Daemon, name: str, faulty: bool = False) -> str:
    """Makes its file if there is none. A faulty leg is the error bdev EE_<name>."""
    path = image_path(daemon, name)
    size = path.stat().st_size if path.exists() else DATA_BYTES + SUPERBLOCK_AREA
    create_bdev(daemon, "uring", name, size=size)
    if faulty:
        daemon.rpc("bdev_error_create", base_name=name)
    return f"EE_{name}" if faulty else name


def create_array(daemon: Daemon, legs: Sequence[str], level: str = "raid1", **params: Any) -> None:
    strips = {} if level == "raid1" else {"strip_size_kb": 64}
    params = {"name": ARRAY, **strips, **params}
    daemon.rpc("bdev_raid_create", raid_level=level, base_bdevs=list(legs), **params)


def create_mirror(daemon: Daemon, faulty: bool = False, **params: Any) -> None:
    """On the legs a and b. Returns when it is healthy."""
    create_array(daemon, [open_leg(daemon, name, faulty) for name in "ab"], **params)
    await_health(daemon, "ok")


def arrays(daemon: Daemon) -> list[dict[str, Any]]:
    return list(daemon.rpc("bdev_raid_get_bdevs", category="all"))


def array_info(daemon: Daemon) -> dict[str, Any]:
    return next(array for array in arrays(daemon) if array["name"] == ARRAY)


def leg_states(daemon: Daemon) -> list[str]:
    return [leg["state"] for leg in array_info(daemon)["base_bdevs_list"]]


def await_health(daemon: Daemon, health: str) -> None:
    wait_until(lambda: array_info(daemon)["health"] == health, f"the array to be {health}")


def last_job(daemon: Daemon) -> dict[str, Any]:
    return dict(max(daemon.rpc("bdev_get_jobs"), key=lambda job: int(job["id"])))


def inject(daemon: Daemon, leg: str, io_type: str, count: int = 2**32 - 1) -> None:
    daemon.rpc(
        "bdev_error_inject_error", name=leg, io_type=io_type, error_type="failure", num=count
    )


@contextmanager
def guest(daemon: Daemon, bdev: str = ARRAY) -> Iterator[BlkDisk]:
    with attach_blk(serve_blk(daemon, bdev, "guest")) as disk:
        yield disk
    daemon.rpc("vhost_delete_controller", ctrlr="guest")


def leg_data(daemon: Daemon, name: str) -> bytes:
    """What a leg with a superblock has after that."""
    return image_path(daemon, name).read_bytes()[SUPERBLOCK_AREA:]


def overwrite(daemon: Daemon, name: str, offset: int, data: bytes) -> None:
    """Changes a leg's file behind the daemon's back."""
    with image_path(daemon, name).open("r+b") as image:
        image.seek(offset)
        image.write(data)
