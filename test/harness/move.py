"""Shorthand for tests of moves."""

from typing import Any

from harness.daemon import Daemon
from harness.memory import MIB
from harness.serving import create_bdev, image_path
from harness.wait import wait_until

SIZE = 4 * MIB


def begin(daemon: Daemon, source: str, destination: str, **params: Any) -> int:
    return int(daemon.rpc("bdev_move", src_name=source, dst_name=destination, **params))


def listed(daemon: Daemon, job: int) -> dict[str, Any]:
    return dict(daemon.rpc("bdev_get_jobs", id=job)[0])


def outcome(daemon: Daemon, job: int, past: tuple[str, ...] = ("running", "ready")) -> Any:
    """Waits until the job is in none of those states, and returns it as it is listed."""
    wait_until(lambda: listed(daemon, job)["state"] not in past, f"job {job}")
    return listed(daemon, job)


def move(daemon: Daemon, source: str, destination: str, **params: Any) -> None:
    job = outcome(daemon, begin(daemon, source, destination, **params))
    assert job["state"] == "done", job


def make_ready(daemon: Daemon, source: str, destination: str, **params: Any) -> int:
    job = begin(daemon, source, destination, auto_complete=False, **params)
    assert outcome(daemon, job, past=("running",))["state"] == "ready", listed(daemon, job)
    return job


def create_pool(daemon: Daemon, base: str, name: str, **options: Any) -> None:
    daemon.rpc("bdev_lvol_create_lvstore", bdev_name=base, lvs_name=name, **options)


def create_thin(daemon: Daemon, alias: str, size_mib: int) -> str:
    """Returns `alias`, which is "store/volume"."""
    store, name = alias.split("/")
    params = {"lvol_name": name, "size_in_mib": size_mib, "thin_provision": True}
    daemon.rpc("bdev_lvol_create", lvs_name=store, **params)
    return alias


def create_file(daemon: Daemon, name: str, size: int = SIZE, fill: bytes = b"", **more: Any) -> str:
    """`fill` is what it begins with; or one byte, for all of it."""
    image_path(daemon, name).write_bytes(fill * size if len(fill) == 1 else fill)
    return create_bdev(daemon, "uring", name, size=size, **more)


def create_faulty(daemon: Daemon, name: str, **options: Any) -> str:
    daemon.rpc("bdev_error_create", base_name=create_file(daemon, name, **options))
    return f"EE_{name}"


def inject(daemon: Daemon, bdev: str, io_type: str, error_type: str, num: int = 1) -> None:
    params = {"io_type": io_type, "error_type": error_type, "num": num}
    daemon.rpc("bdev_error_inject_error", name=bdev, **params)


def served_bdev(daemon: Daemon) -> Any:
    """That of the first blk controller."""
    return daemon.rpc("vhost_get_controllers")[0]["backend_specific"]["block"]["bdev"]
