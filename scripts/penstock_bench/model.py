"""What is served, how it is loaded, and what comes of that."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

ROOT = Path(__file__).resolve().parents[2]
MIB = 1 << 20


class BenchError(Exception):
    """Something could not be measured. The text says why."""


@dataclass(frozen=True)
class Setting:
    """How long to measure, and at how many points."""

    rounds: int
    seconds: float
    depths: tuple[int, ...]
    sizes: tuple[int, ...]
    crowds: tuple[int, ...]
    scattered_sizes: tuple[int, ...]
    offered_rates: tuple[int, ...]
    disks_in_one_guest: int = 42
    office_guests: int = 32
    silent_guests: int = 1000
    busy_guests: int = 100
    full_store_gib: int = 8192

    @property
    def warmup_seconds(self) -> float:
        return self.seconds / 4


@dataclass(frozen=True)
class Bench:
    """The machine, and what the user has asked for."""

    setting: Setting
    build: Path
    scratch: Path
    cores: tuple[int, ...]
    drives: tuple[str, ...]
    disk_mib: int
    guests: str | None  # the accelerator, where the load is fio in guests

    @property
    def perf(self) -> Path:
        return self.build / "bin/penstock-perf"

    def load_cores(self, target_cores: int) -> tuple[int, ...]:
        """Targets take cores from the start, and the load has the rest."""
        return self.cores[target_cores:] or self.cores


@dataclass(frozen=True)
class Layout:
    export: str = "blk"  # or "scsi" or "nvme"
    # A null bdev; "raid1", on two; or "split", "lvol" or "luks", in RAM.
    # On drives, whole is split.
    store: str = "whole"
    packed: bool = False
    guests: int = 1
    disks_per_guest: int = 1
    queues: int = 1  # of each disk
    cores: int = 1
    iops_limit: int = 0  # of each disk

    @property
    def disks(self) -> int:
        return self.guests * self.disks_per_guest


@dataclass(frozen=True)
class Load:
    """Random requests, `depth` at a time on each disk. With a rate, that is only the most."""

    depth: int
    size: int = 4096
    read_percent: int = 100
    scattered: bool = False  # each page is a segment
    rate: float = 0  # offered to each disk, a second
    interrupts: bool = False  # the load sleeps, as it does with a rate and no neighbour
    neighbour_depth: int = 0  # of the first disk, which is then not counted


@dataclass(frozen=True)
class Sample:
    iops: float
    slowest_iops: float  # of any one disk
    mean_us: float
    p99_us: float = 0  # 0: not known
    p999_us: float = 0
    p50_us: float = 0
    cpu_percent: float = 0  # of one core, which the target used
    cpu_us: float = 0  # the target's, for each request
    busy_us: float = 0  # the same, without its polls that found nothing


Measure = Callable[[Load], Sample]


class Contender(Protocol):
    def turn(self) -> AbstractContextManager[Measure]:
        """Gives it the machine. Between its turns it uses no core and holds no drive."""

    def close(self) -> None: ...


def is_pci_address(drive: str) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]", drive, re.IGNORECASE))


def core_list(cores: tuple[int, ...]) -> str:
    return ",".join(map(str, cores))


def cores_text(count: int) -> str:
    return f"{count} core{'s' * (count > 1)}"
