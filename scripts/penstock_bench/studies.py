"""The studies. Each measures, and then says which tables and plots show it."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import replace

from . import sharing
from .driver_cost import driver_cost
from .encryption import encryption
from .loads import Bdevperf, Fio, Perf
from .model import MIB, Bench, Contender, Layout, Load, cores_text, is_pci_address
from .moves import moves
from .nbd import nbdcopy
from .nvme_initiator import nvme_initiator
from .nvme_tcp import nvme_tcp
from .race import Entry, Field
from .raid import raid1
from .report import Section
from .take_over import take_over
from .targets import Call, null_bdev

FILE_MIB = 256
GUEST_IOPS_LIMIT = 25_000


def _core_counts(most: int) -> list[int]:
    most = max(most, 1)
    return sorted({most, *(1 << power for power in range(most.bit_length()))})


def in_process(field: Field, section: Section) -> None:
    bench, grid, entries = field.bench, section.grid(field.bench.setting), []
    counts, load = _core_counts(len(bench.cores)), Load(128)
    for count in counts:
        calls = [null_bdev(f"Null{index}", 1024) for index in range(count)]
        cores, row = bench.cores[:count], cores_text(count)
        entries.append(Entry(row, "penstock-perf", Perf(bench, calls, cores), load))
        for name, program in field.bdevperfs.items():
            entries.append(Entry(row, name, Bdevperf(bench, calls, cores, program), load))
    grid.race(entries, bench.setting.rounds)
    section.rates(grid, "Cores")
    section.row_ratios(
        grid, {f"{n} cores against 1": (cores_text(n), cores_text(1)) for n in counts[1:]}
    )
    section.plot(grid, "null bdevs in the same process, depth 128")
    section.headline("The block layer alone", grid, [cores_text(1)])


def scaling(field: Field, section: Section) -> None:
    grid, counts = section.grid(field.bench.setting), _core_counts(len(field.bench.cores) // 2)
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
            suffix = f", {cores_text(count)}" if len(counts) > 1 else ""
            loads = {mix: Load(64, read_percent=percent) for mix, percent in mixes.items()}
            field.race(grid, {f"{name}, {mix}{suffix}": (layout, loads[mix]) for mix in mixes})
    section.rates(grid, "Disk and load")
    section.plot(grid, "4 KiB at depth 64, two guests a core")
    label = "blk and SCSI on splits and thin volumes in RAM, where copying takes most of the time"
    section.headline(label, grid, grid.rows)


def volumes(field: Field, section: Section) -> None:
    grid = section.grid(field.bench.setting)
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
    label = "vhost-user-blk on a null disk, depth 128: split ring, packed ring"
    section.headline(label, grid, ["Split ring", "Packed ring"])


def density(field: Field, section: Section) -> None:
    grid = section.grid(field.bench.setting)
    cores = max(1, len(field.bench.cores) // 4)
    for guests in field.bench.setting.crowds:
        layout = Layout(guests=guests, cores=cores, iops_limit=GUEST_IOPS_LIMIT)
        field.race(grid, {str(guests): (layout, Load(1))})
    section.rates(grid, "Guests")
    caption = "The slowest guest's IOPS / everyone's 99th percentile latency in µs:"
    section.details(grid, "Guests", caption, ["slowest_iops", "p99_us"])
    section.plot(
        grid, f"guests limited to {GUEST_IOPS_LIMIT:,} each, on {cores_text(cores)}", axis="Guests"
    )


def depth(field: Field, section: Section) -> None:
    grid = section.grid(field.bench.setting)
    field.race(grid, {str(n): (Layout(), Load(n)) for n in field.bench.setting.depths})
    section.rates(grid, "Depth")
    section.latencies(grid, "Depth")
    section.plot(grid, "4 KiB reads from one blk device", axis="Queue depth")
    section.plot(grid, "4 KiB reads from one blk device", "p99_us", axis="Queue depth")
    section.headline("The same at depth 1, split ring", grid, ["1"])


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
    bench, grid = field.bench, section.grid(field.bench.setting)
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
    grid = section.grid(field.bench.setting)
    field.race(grid, {f"Depth {count}": (Layout("nvme"), Load(count)) for count in (1, 128)})
    section.rates(grid, "Load")
    section.plot(grid, "4 KiB reads from one vfio-user controller")
    section.headline("vfio-user NVMe on a null disk, depth 128", grid, ["Depth 128"])


def scattered(field: Field, section: Section) -> None:
    grid, sizes = section.grid(field.bench.setting), field.bench.setting.scattered_sizes
    cases = [("blk", Layout(), size) for size in sizes]
    cases += [
        ("blk, packed ring", Layout(packed=True), sizes[-1]),
        ("SCSI", Layout("scsi"), sizes[-1]),
    ]
    rows = {
        f"{name}, {size >> 10} KiB": (layout, Load(32, size, scattered=True))
        for name, layout, size in cases
    }
    field.race(grid, rows)
    section.rates(grid, "Device and size")
    section.plot(grid, "reads into scattered pages, depth 32")
    section.headline(
        f"Reads of {sizes[0] >> 10} KiB and of {sizes[-1] >> 10} KiB, in scattered pages of 4 KiB",
        grid,
        [f"blk, {size >> 10} KiB" for size in (sizes[0], sizes[-1])],
    )


def offered(field: Field, section: Section) -> None:
    setting = field.bench.setting
    for guests in (1, setting.office_guests):
        grid, who = section.grid(setting), f"{guests} guests" if guests > 1 else "one guest"
        layout, axis = Layout(guests=guests), "Requests offered a second"
        rates = setting.offered_rates
        field.race(grid, {f"{rate:,}": (layout, Load(32, rate=rate / guests)) for rate in rates})
        caption = (
            f"From {who}, as IOPS / percent of a core / median / 99th percentile latency in µs:"
        )
        section.details(grid, "Offered", caption, ["iops", "cpu_percent", "p50_us", "p99_us"])
        section.plot(grid, f"4 KiB reads from {who}", "cpu_percent", axis)
        section.plot(grid, f"4 KiB reads from {who}", "p50_us", axis)


def many_disks(field: Field, section: Section) -> None:
    grid, setting = section.grid(field.bench.setting), field.bench.setting
    layout = Layout(disks_per_guest=setting.disks_in_one_guest)
    field.race(grid, {str(size): (layout, Load(32, size, 50)) for size in setting.sizes})
    section.rates(grid, "Bytes")
    section.plot(grid, f"{layout.disks} disks, 50/50 at depth 32", axis="Request size, bytes")


STUDIES: dict[str, tuple[str, Callable[[Field, Section], None]]] = {
    "offered": ("CPU and latency against offered load", offered),
    "volumes": ("Volumes and rings", volumes),
    "raid1": ("Mirrors", raid1),
    "depth": ("Queue depth", depth),
    "scattered": ("Large requests", scattered),
    "scaling": ("Core scaling", scaling),
    "density": ("Density", density),
    "many-disks": ("One guest with many disks", many_disks),
    "neighbours": ("A light guest beside a heavy one", sharing.neighbours),
    "limits": ("Rate limits", sharing.limits),
    "idle": ("Silent guests", sharing.idle),
    "nvme": ("NVMe for guests", nvme),
    "in-process": ("The block layer alone", in_process),
    "file": ("A file", file),
    "moves": ("Moves", moves),
    "take-over": ("Take-overs", take_over),
    "nvme-driver": ("The NVMe driver", driver_cost),
    "encryption": ("Encryption", encryption),
    "nbd": ("NBD", nbdcopy),
    "nvme-tcp": ("The NVMe/TCP target", nvme_tcp),
    "nvme-initiator": ("The NVMe/TCP initiator", nvme_initiator),
}
# Those that are left out boot a guest, or need other programs.
USUAL = [
    name
    for name in STUDIES
    if name not in ("nvme-driver", "encryption", "nbd", "nvme-tcp", "nvme-initiator")
]
GROUPS = {
    "vhost": [
        name for name in USUAL if name not in ("nvme", "in-process", "file", "moves", "take-over")
    ]
}
