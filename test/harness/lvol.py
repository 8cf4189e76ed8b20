"""Shorthand for tests of volume stores. The store is "lvs", on the bdev BDEV."""

import errno
import itertools
import struct
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from harness.blk import BlkDisk, attach_blk
from harness.daemon import BUILD, Daemon
from harness.memory import KIB, MIB
from harness.serving import BDEV, create_bdev, serve_blk
from harness.wait import wait_until

STORE_BYTES = 32 * MIB
CLAIMS = range(32 * KIB, 48 * KIB, 4 * KIB)

_controllers = itertools.count()


def crc32c(data: bytes) -> int:
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc ^ 0xFFFFFFFF


def open_base(daemon: Daemon, kind: str = "uring", size: int = STORE_BYTES) -> str:
    return create_bdev(daemon, kind, size=size)


def create_store(daemon: Daemon, kind: str = "uring", **options: Any) -> None:
    open_base(daemon, kind)
    daemon.rpc("bdev_lvol_create_lvstore", bdev_name=BDEV, lvs_name="lvs", **options)


def create_volume(daemon: Daemon, name: str, size_mib: int, thin: bool = True) -> str:
    params = {"lvol_name": name, "size_in_mib": size_mib, "thin_provision": thin}
    return str(daemon.rpc("bdev_lvol_create", lvs_name="lvs", **params))


def snapshot(daemon: Daemon, volume: str, name: str) -> str:
    return str(daemon.rpc("bdev_lvol_snapshot", lvol_name=f"lvs/{volume}", snapshot_name=name))


def clone(daemon: Daemon, source: str, name: str) -> str:
    return str(daemon.rpc("bdev_lvol_clone", snapshot_name=f"lvs/{source}", clone_name=name))


def store_names(daemon: Daemon) -> list[str]:
    return [store["name"] for store in daemon.rpc("bdev_lvol_get_lvstores")]


def store_info(daemon: Daemon) -> dict[str, Any]:
    return dict(daemon.rpc("bdev_lvol_get_lvstores", lvs_name="lvs")[0])


def used_clusters(daemon: Daemon) -> int:
    info = store_info(daemon)
    return int(info["total_data_clusters"] - info["free_clusters"])


def volumes(daemon: Daemon) -> dict[str, dict[str, Any]]:
    return {volume["name"]: volume for volume in daemon.rpc("bdev_lvol_get_lvols")}


@contextmanager
def attached(daemon: Daemon, volume: str, **options: Any) -> Iterator[BlkDisk]:
    controller = f"volume.{next(_controllers)}"
    alias = volume if "/" in volume else f"lvs/{volume}"
    with attach_blk(serve_blk(daemon, alias, controller), **options) as disk:
        yield disk
    daemon.rpc("vhost_delete_controller", ctrlr=controller)


def read_all(disk: BlkDisk, size: int) -> bytes:
    return b"".join(disk.read(at, min(MIB, size - at)) for at in range(0, size, MIB))


def contents(daemon: Daemon, volume: str, size: int | None = None) -> bytes:
    with attached(daemon, volume) as disk:
        return read_all(disk, size or disk.size_bytes)


def write(daemon: Daemon, volume: str, offset: int, data: bytes) -> None:
    with attached(daemon, volume) as disk:
        for at in range(0, len(data), MIB):
            disk.write(offset + at, data[at : at + MIB])


def store_tool(*words: str | Path) -> subprocess.CompletedProcess[str]:
    command = [BUILD / "bin" / "penstock-store", *words]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def create_faulty_store(daemon: Daemon, **options: Any) -> str:
    """Returns the name of the error bdev that lies between the store and its file."""
    base = "EE_" + open_base(daemon)
    daemon.rpc("bdev_error_create", base_name=BDEV)
    daemon.rpc("bdev_lvol_create_lvstore", bdev_name=base, lvs_name="lvs", **options)
    return base


def wait_for_clearing(daemon: Daemon) -> None:
    wait_until(lambda: not store_info(daemon).get("clusters_to_clear"), "the end of the clearing")


@contextmanager
def losing_writes(path: Path) -> Iterator[None]:
    """Afterwards, the clusters of a store in this file hold what they held before."""
    before = path.read_bytes()
    yield
    (data_offset,) = struct.unpack_from("<Q", before, 80)
    with path.open("r+b") as image:
        image.seek(data_offset)
        image.write(before[data_offset:])


def fill_folder(folder: Path) -> None:
    """Fills its file system with a file called "filler"."""
    try:
        with (folder / "filler").open("ab", buffering=0) as filler:
            while True:
                filler.write(bytes(64 * KIB))
    except OSError as failure:
        if failure.errno != errno.ENOSPC:
            raise


def open_pool(daemon: Daemon, folder: Path) -> None:
    with (folder / "pool").open("ab") as pool:
        pool.truncate(1024 * MIB)
    daemon.rpc("bdev_aio_create", name=BDEV, filename=str(folder / "pool"), block_size=512)
