"""The programs that make requests, and how to read what they print."""

from __future__ import annotations

import json
import math
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .model import MIB, Bench, BenchError, Layout, Load, Measure, Sample, core_list
from .process import output_of
from .targets import Call, Served, write_config

SOCKET_FLAGS = {"blk": "--vhost-blk", "scsi": "--vhost-scsi", "nvme": "--nvme"}
FILL_BYTES = 64 << 10
PAGE_BYTES = 4096
ENDLESS_S = 1_000_000


def _workload_flags(load: Load) -> list[object]:
    flags: list[object] = ["-o", load.size, "-w", "randrw", "-M", load.read_percent]
    flags += ["--scatter", PAGE_BYTES] * load.scattered + ["--interrupts"] * load.interrupts
    if load.neighbour_depth:
        # These two apply to the disk that was named last.
        flags += ["-q", load.neighbour_depth, "--disk-depth", load.depth]
        return flags + ["--disk-rate", load.rate] * bool(load.rate)
    return [*flags, "-q", load.depth, *["--rate", load.rate] * bool(load.rate)]


def _perf_command(bench: Bench, cores: tuple[int, ...], seconds: float) -> list[object]:
    mask = f"[{core_list(cores)}]"
    return [bench.perf, "--silence-noticelog", "-m", mask, "-t", seconds, "-S", 0]


def _perf(bench: Bench, cores: tuple[int, ...], seconds: float, flags: Sequence[object]) -> Any:
    command = [*_perf_command(bench, cores, seconds), "--output-json", "-", *flags]
    return json.loads(output_of(command, cores, seconds))


def _perf_sample(bench: Bench, cores: tuple[int, ...], disks: list[object], load: Load) -> Sample:
    seconds = bench.setting.seconds
    flags = ["--warmup", bench.setting.warmup_seconds, *disks, *_workload_flags(load)]
    while True:
        results = _perf(bench, cores, seconds, flags)
        jobs = results["jobs"][-1:] if load.neighbour_depth else results["jobs"]
        total = jobs[0] if load.neighbour_depth else results["total"]
        if total["requests"]:
            break
        # On a busy machine a short run can pass with no request done. A stuck one fails by itself.
        seconds *= 4
    mean, p99, p999, p50 = (total["latency_us"][name] for name in ("mean", "p99", "p99.9", "p50"))
    slowest = min(job["iops"] for job in jobs)
    return Sample(total["iops"], slowest, mean, p99, p999, p50, results.get("cpu_percent", 0))


@dataclass(frozen=True)
class SocketLoad:
    """penstock-perf, playing the guests."""

    bench: Bench
    layout: Layout
    served: Served

    @property
    def cores(self) -> tuple[int, ...]:
        return self.bench.load_cores(self.layout.cores)[: self.layout.disks]

    @property
    def _flags(self) -> list[object]:
        assert self.served.process
        return [
            *["--packed"] * self.layout.packed,
            *("--queues", self.layout.queues, "--cpu-of", self.served.process.pid),
            *(f"{SOCKET_FLAGS[self.layout.export]}={path}" for path in self.served.sockets),
        ]

    def measure(self, load: Load) -> Sample:
        return _perf_sample(self.bench, self.cores, self._flags, load)

    def endless(self, load: Load) -> list[object]:
        """A command that goes on until it is ended."""
        command = _perf_command(self.bench, self.cores, ENDLESS_S)
        return [*command, *self._flags, *_workload_flags(load)]

    def fill(self) -> None:
        """Writes every disk whole, since reading what was never written is a short cut."""
        flags = [*self._flags, "-q", 8, "-o", FILL_BYTES, "-w", "write"]
        needed, seconds = self.bench.disk_mib * MIB // FILL_BYTES, 0.05
        while True:
            jobs = _perf(self.bench, self.cores, seconds, flags)["jobs"]
            least = min(job["requests"] for job in jobs)
            if least >= needed:
                return
            seconds *= min(8, 1.5 * needed / max(least, 1))


def fio_arguments(bench: Bench, load: Load, files: Sequence[object]) -> list[str]:
    return [
        "--output-format=json", "--direct=1", "--time_based", "--norandommap", "--randrepeat=0",
        f"--runtime={math.ceil(bench.setting.seconds * 1000)}ms", "--lat_percentiles=1",
        f"--ramp_time={math.ceil(bench.setting.warmup_seconds * 1000)}ms", "--rw=randrw",
        "--unified_rw_reporting=1", f"--rwmixread={load.read_percent}", f"--bs={load.size}",
        f"--iodepth={load.depth}", "--thread", "--disk_util=0",
        *[f"--rate_iops={math.ceil(load.rate)}", "--rate_process=poisson"] * bool(load.rate),
        *(word for file in files for word in ("--name=job", f"--filename={file}")),
    ]  # fmt: skip


def fio_sample(outputs: Sequence[str]) -> Sample:
    """Percentiles of several jobs cannot be merged, so each is that of the worst job."""
    jobs = [job["mixed"] for text in outputs for job in json.loads(text[text.index("{") :])["jobs"]]
    iops = sum(job["iops"] for job in jobs)

    def worst_us(percentile: str) -> float:
        return (
            float(max(job["lat_ns"].get("percentile", {}).get(percentile, 0) for job in jobs)) / 1e3
        )

    mean_us = sum(job["lat_ns"]["mean"] * job["iops"] for job in jobs) / (iops or 1) / 1e3
    slowest = min(job["iops"] for job in jobs)
    p99, p999, p50 = map(worst_us, ("99.000000", "99.900000", "50.000000"))
    return Sample(iops, slowest, mean_us, p99, p999, p50)


@dataclass(frozen=True)
class InProcess:
    """A contender that is its own load, and runs only while it is measured."""

    bench: Bench
    calls: list[Call]
    cores: tuple[int, ...]

    def measure(self, load: Load, config: Path) -> Sample:
        raise NotImplementedError

    @contextmanager
    def turn(self) -> Iterator[Measure]:
        with tempfile.TemporaryDirectory(dir=self.bench.scratch) as folder:
            config = write_config(Path(folder) / "config.json", bdev=self.calls)
            yield lambda load: self.measure(load, config)

    def close(self) -> None:
        pass


class Perf(InProcess):
    def measure(self, load: Load, config: Path) -> Sample:
        return _perf_sample(self.bench, self.cores, ["-c", config], load)


@dataclass(frozen=True)
class Bdevperf(InProcess):
    program: Path

    def measure(self, load: Load, config: Path) -> Sample:
        seconds = math.ceil(self.bench.setting.seconds)
        command = [
            self.program, "-u", "--disable-cpumask-locks", "-r", config.with_name("rpc"),
            "-m", f"[{core_list(self.cores)}]", "-c", config, "-t", seconds,
            "-q", load.depth, "-o", load.size, "-w", "randread",
        ]  # fmt: skip
        assert load.read_percent == 100
        total = re.search(r"^ *Total +:(.*)", output_of(command, self.cores, seconds), re.MULTILINE)
        if not total:
            raise BenchError("bdevperf printed no total")
        iops, *_, mean_us, _, _ = map(float, total[1].split())
        return Sample(iops, iops / len(self.cores), mean_us)


@dataclass(frozen=True)
class Fio(InProcess):
    engine: str
    filename: str

    def measure(self, load: Load, config: Path) -> Sample:
        command = ["fio", f"--ioengine={self.engine}"]
        if self.calls:
            command.append(f"--spdk_json_conf={config}")
        command += fio_arguments(self.bench, load, [self.filename.replace(":", "\\:")])
        return fio_sample([output_of(command, self.cores, self.bench.setting.seconds)])
