"""Shorthand for the set-ups that tests begin with."""

from pathlib import Path
from typing import Any

from harness.daemon import Daemon
from harness.memory import MIB

BDEV = "Disk0"
CONTROLLER = "vhost.0"
DISK_BYTES = 16 * MIB


def image_path(daemon: Daemon, name: str = BDEV) -> Path:
    return daemon.dir / f"{name}.img"


def create_bdev(
    daemon: Daemon,
    kind: str = "malloc",
    name: str = BDEV,
    *,
    size: int = DISK_BYTES,
    block_bytes: int = 512,
) -> str:
    """Returns the bdev's name. A split is the second half of a malloc bdev called `name`.

    "uring" and "aio" use image_path(), and keep what an earlier daemon left there.
    """
    if kind == "split":
        create_bdev(daemon, "malloc", name, size=2 * size, block_bytes=block_bytes)
        return str(daemon.rpc("bdev_split_create", base_bdev=name, split_count=2)[1])
    if kind in ("uring", "aio"):
        with image_path(daemon, name).open("ab") as image:
            image.truncate(size)
        where: dict[str, Any] = {"filename": image.name}
    else:
        where = {"num_blocks": size // block_bytes}
    return str(daemon.rpc(f"bdev_{kind}_create", name=name, block_size=block_bytes, **where))


def serve_blk(daemon: Daemon, bdev: str, controller: str = CONTROLLER, **params: Any) -> Path:
    """Returns the new controller's socket."""
    daemon.rpc("vhost_create_blk_controller", ctrlr=controller, dev_name=bdev, **params)
    return daemon.socket_path(controller)


def serve_new(daemon: Daemon, kind: str = "malloc", **bdev_options: Any) -> Path:
    """Serves a new bdev on CONTROLLER."""
    return serve_blk(daemon, create_bdev(daemon, kind, **bdev_options))


def bdevs_by_name(daemon: Daemon) -> dict[str, Any]:
    return {bdev["name"]: bdev for bdev in daemon.rpc("bdev_get_bdevs")}


def iostat(daemon: Daemon, bdev: str = BDEV) -> dict[str, Any]:
    return dict(daemon.rpc("bdev_get_iostat", name=bdev)["bdevs"][0])
