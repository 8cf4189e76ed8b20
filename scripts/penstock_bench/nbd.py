"""nbdcopy from and to one file, which Penstock, qemu-nbd and nbdkit each serve in turn.

Every server and nbdcopy may use all the cores. A sample's `iops` holds MiB a second.
"""

from __future__ import annotations

import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from .model import MIB, Bench, Load, Measure, Sample, core_list
from .process import output_of, server
from .race import Entry, Field
from .report import Section
from .targets import write_config

SERVERS = ("Penstock", "qemu-nbd", "nbdkit")
IMAGE_DISKS = 4  # the image's size, in units of --disk-mib
NBDCOPY_REQUEST_BYTES = 256 << 10


def _command(bench: Bench, name: str, image: Path, is_direct: bool, folder: Path) -> list[object]:
    """Each makes the file `ready` last."""
    socket, ready = folder / "nbd", folder / "ready"
    if name == "nbdkit":
        cache = ["cache=none"] * is_direct
        return ["nbdkit", "--foreground", "-U", socket, "-P", ready, "file", image, *cache]
    if name == "qemu-nbd":
        cache = ["--cache=none", "--aio=native"] * is_direct
        options = ["--format=raw", "--export-name=e", "--persistent", "--shared=0", *cache]
        return ["qemu-nbd", *options, "--socket", socket, "--pid-file", ready, image]
    export = {"bdev_name": "Image", "name": "e", "socket": str(socket), "writable": True}
    last = {"bdev_name": "Image", "name": "ready", "socket": str(ready)}
    config = write_config(
        folder / "config.json",
        bdev=[("bdev_uring_create", {"name": "Image", "filename": str(image)})],
        nbd=[("nbd_create_export", export), ("nbd_create_export", last)],
    )
    cores = f"[{core_list(bench.cores)}]"
    return [bench.build / "bin/penstock", "-r", folder / "rpc", "-m", cores, "-c", config]


@dataclass(frozen=True)
class _Contender:
    bench: Bench
    name: str
    image: Path
    source: Path  # of what is written
    is_direct: bool

    def _copy_seconds(self, load: Load, uri: str) -> float:
        if self.is_direct:
            with self.image.open("rb") as image:
                os.posix_fadvise(image.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        ends = [uri, "null:"] if load.read_percent else ["--flush", self.source, uri]
        began = time.monotonic()
        output_of(["nbdcopy", f"--request-size={load.size}", *ends], self.bench.cores)
        return time.monotonic() - began

    def _measure(self, load: Load, uri: str) -> Sample:
        times: list[float] = []
        while sum(times) < self.bench.setting.seconds:
            times.append(self._copy_seconds(load, uri))
        rate = self.image.stat().st_size / MIB / statistics.median(times)
        return Sample(rate, rate, 0)

    @contextmanager
    def turn(self) -> Iterator[Measure]:
        with tempfile.TemporaryDirectory(dir=self.bench.scratch) as name:
            folder = Path(name)
            command = _command(self.bench, self.name, self.image, self.is_direct, folder)
            with server(command, self.bench.cores, folder, (folder / "ready").exists):
                yield lambda load: self._measure(load, f"nbd+unix:///e?socket={folder}/nbd")

    def close(self) -> None:
        """Nothing outlasts a turn."""


def _filled(path: Path, mib: int) -> Path:
    with path.open("wb") as file:
        file.writelines([os.urandom(MIB)] * mib)
        file.flush()
        os.fsync(file.fileno())
    return path


def nbdcopy(field: Field, section: Section) -> None:
    bench, grid = field.bench, section.grid(field.bench.setting)
    read, write = (Load(0, NBDCOPY_REQUEST_BYTES, read_percent) for read_percent in (100, 0))
    with tempfile.TemporaryDirectory(dir="/dev/shm") as ram:
        source, in_ram, on_disk = (
            _filled(path, IMAGE_DISKS * bench.disk_mib)
            for path in (Path(ram, "source"), Path(ram, "image"), bench.scratch / "nbd.img")
        )
        rows = {
            "Reading a file in RAM": (in_ram, read),
            "The same, 4 KiB at a time": (in_ram, Load(0, 4096)),
            "Writing a file in RAM": (in_ram, write),
            "Reading a file on disk": (on_disk, read),
            "Writing a file on disk": (on_disk, write),
        }
        entries = [
            Entry(row, name, _Contender(bench, name, image, source, image == on_disk), load)
            for row, (image, load) in rows.items()
            for name in SERVERS
        ]
        grid.race(entries, bench.setting.rounds)
        on_disk.unlink()
    section.rates(grid, "nbdcopy", "MiB/s")
