"""The studies. Each measures, and then says which tables and plots show it."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from .loads import Bdevperf, Fio, Perf
from .model import MIB, Bench, Contender, Layout, Load, is_pci_address
from .race import Entry, Grid, Stand
from .report import Section
from .targets import Call, Target, null_bdev

FILE_MIB = 256
GUEST_IOPS_LIMIT = 25_000


@dataclass(frozen=True)
class Field:
    """Who takes part."""

    bench: Bench
    targets: list[Target]
    bdevperfs: dict[str, Path]

    def race(self, grid: Grid, rows: dict[str, tuple[Layout, Load]]) -> None:
        """Every target that can, in every row, all in the same rounds."""
        stands: dict[tuple[int, Layout], Stand] = {}
        entries = []
        for row, (layout, load) in rows.items():
            for index, target in enumerate(self.targets):
                if target.takes(self.bench, layout):
                    stand = stands.setdefault((index, layout), Stand(self.bench, target, layout))
                    entries.append(Entry(row, target.name, stand, load))
        grid.race(entries, self.bench.setting.rounds)


def _core_counts(most: int) -> list[int]:
    most = max(most, 1)
    return sorted({most, *(1 << power for power in range(most.bit_length()))})


def _cores(count: int) -> str:
    return f"{count} core{'s' * (count > 1)}"


def in_process(field: Field, section: Section) -> None:
    bench, grid, entries = field.bench, section.grid(), []
    counts, load = _core_counts(len(bench.cores)), Load(128)
    for count in counts:
        calls = [null_bdev(f"Null{index}", 1024) for index in range(count)]
        cores, row = bench.cores[:count], _cores(count)
        entries.append(Entry(row, "penstock-perf", Perf(bench, calls, cores), load))
        for name, program in field.bdevperfs.items():
            entries.append(Entry(row, name, Bdevperf(bench, calls, cores, program), load))
    grid.race(entries, bench.setting.rounds)
    section.rates(grid, "Cores")
    section.row_ratios(grid, {f"{n} cores against 1": (_cores(n), _cores(1)) for n in counts[1:]})
    section.plot(grid, "null bdevs in the same process, depth 128")


def scaling(field: Field, section: Section) -> None:
    grid, counts = section.grid(), _core_counts(len(field.bench.cores) // 2)
    mixes = {"read": 100, "write": 0, "70/30": 70}
    kinds = {
        "SCSI on split": Layout("scsi", "split"),
        "SCSI on lvol": Layout("scsi", "lvol"),
        "blk on lvol": Layout("blk", "lvol"),
        "blk on split": Layout("blk", "split"),
    }
    for name, kind in kinds.items():
        for count in counts:
            layout = replace(kind, cores=count, guests=2 * count)
            suffix = f", {_cores(count)}" if len(counts) > 1 else ""
            loads = {mix: Load(64, read_percent=percent) for mix, percent in mixes.items()}
            field.race(grid, {f"{name}, {mix}{suffix}": (layout, loads[mix]) for mix in mixes})
    section.rates(grid, "Disk and load")
    section.plot(grid, "4 KiB at depth 64, two guests a core")


def volumes(field: Field, section: Section) -> None:
    grid = section.grid()
    layouts = {
        "Split bdev": Layout(store="split"),
        "Volume": Layout(store="lvol"),
        "Split ring": Layout(),
        "Packed ring": Layout(packed=True),
    }
    field.race(
        grid, {name: (layout, Load(128, read_percent=70)) for name, layout in layouts.items()}
    )
    section.rates(grid, "Disk")
    section.row_ratios(
        grid,
        {
            "Volume against split bdev": ("Volume", "Split bdev"),
            "Packed against split ring": ("Packed ring", "Split ring"),
        },
    )
    section.plot(grid, "4 KiB, 70/30 at depth 128")


def density(field: Field, section: Section) -> None:
    grid = section.grid()
    cores = max(1, len(field.bench.cores) // 4)
    for guests in field.bench.setting.crowds:
        layout = Layout(guests=guests, cores=cores, iops_limit=GUEST_IOPS_LIMIT)
        field.race(grid, {str(guests): (layout, Load(1))})
    section.rates(grid, "Guests")
    caption = "The slowest guest's IOPS / everyone's 99th percentile latency in µs:"
    section.details(grid, "Guests", caption, ["slowest_iops", "p99_us"])
    section.plot(
        grid, f"guests limited to {GUEST_IOPS_LIMIT:,} each, on {_cores(cores)}", axis="Guests"
    )


def depth(field: Field, section: Section) -> None:
    grid = section.grid()
    field.race(grid, {str(n): (Layout(), Load(n)) for n in field.bench.setting.depths})
    section.rates(grid, "Depth")
    section.latencies(grid, "Depth")
    section.plot(grid, "4 KiB reads from one blk device", axis="Queue depth")
    section.plot(grid, "4 KiB reads from one blk device", "p99_us", axis="Queue depth")


def _file_contenders(bench: Bench, path: str) -> dict[str, Contender]:
    calls: list[Call] = [("bdev_uring_create", {"name": "File", "filename": path})]
    core, engine = bench.cores[:1], bench.build / "fio/spdk_bdev"
    contenders: dict[str, Contender] = {"penstock-perf": Perf(bench, calls, core)}
    if shutil.which("fio"):
        for name in ("libaio", "io_uring"):
            contenders[f"fio {name}"] = Fio(bench, [], core, name, path)
        if engine.exists():
            contenders["fio spdk_bdev"] = Fio(bench, calls, bench.cores[:2], str(engine), "File")
    return contenders


def file(field: Field, section: Section) -> None:
    bench, grid = field.bench, section.grid()
    path = next((drive for drive in bench.drives if not is_pci_address(drive)), None)
    with tempfile.NamedTemporaryFile(dir=bench.scratch) as image:
        if not path:
            for _ in range(FILE_MIB):
                image.write(os.urandom(MIB))
            os.fsync(image.fileno())
        contenders = _file_contenders(bench, path or image.name)
        entries = [
            Entry(str(count), name, contender, Load(count))
            for count in bench.setting.depths
            for name, contender in contenders.items()
        ]
        grid.race(entries, bench.setting.rounds)
    section.rates(grid, "Depth")
    section.latencies(grid, "Depth")
    section.plot(grid, "4 KiB direct reads from a file", axis="Queue depth")


def nvme(field: Field, section: Section) -> None:
    grid, rows, pairs = section.grid(), {}, {}
    for count in (1, 128):
        names = f"vfio-user NVMe, depth {count}", f"vhost-user-blk, depth {count}"
        rows[names[0]] = Layout("nvme"), Load(count)
        rows[names[1]] = Layout("blk"), Load(count)
        pairs[f"NVMe against blk, depth {count}"] = names
    field.race(grid, rows)
    section.rates(grid, "Device")
    section.row_ratios(grid, pairs)
    section.plot(grid, "4 KiB reads from one device")


def many_disks(field: Field, section: Section) -> None:
    grid, setting = section.grid(), field.bench.setting
    layout = Layout(disks_per_guest=setting.disks_in_one_guest)
    field.race(grid, {str(size): (layout, Load(32, size, 50)) for size in setting.sizes})
    section.rates(grid, "Bytes")
    section.plot(grid, f"{layout.disks} disks, 50/50 at depth 32", axis="Request size, bytes")


STUDIES: dict[str, tuple[str, Callable[[Field, Section], None]]] = {
    "in-process": ("The block layer alone", in_process),
    "scaling": ("Core scaling", scaling),
    "volumes": ("Volumes and rings", volumes),
    "density": ("Density", density),
    "depth": ("Queue depth", depth),
    "file": ("A file", file),
    "nvme": ("NVMe against blk", nvme),
    "many-disks": ("One guest with many disks", many_disks),
}
