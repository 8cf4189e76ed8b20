"""spdk_nvme_perf on one core, against a null bdev that each target serves over loopback on another.

The client may be the limit, so the target's time for a request is given too: all that the process
used, and what it spent in rounds of its loop that found work.
"""

from __future__ import annotations

import math
import re
import socket
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from penstock_rpc.client import Client

from .model import Bench, BenchError, Load, Measure, Sample, core_list
from .process import PATIENCE_S, POLL_S, cpu_seconds, output_of, server
from .race import Entry, Field
from .report import Section
from .targets import RpcTarget, answers, null_bdev, write_config

NQN = "nqn.2024-01.org.example:bench"
SPDK_MEMORY_MIB = 512
LOADS = {
    "4 KiB reads, depth 128": Load(128),
    "4 KiB reads, depth 1": Load(1),
    "128 KiB reads, depth 32": Load(32, 128 << 10),
    "128 KiB reads, depth 1": Load(1, 128 << 10),
    "4 KiB writes, depth 128": Load(128, read_percent=0),
    "128 KiB writes, depth 32": Load(32, 128 << 10, read_percent=0),
}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def run_nvme_perf(bench: Bench, perf: Path, port: int, load: Load, seconds: int) -> str:
    cores = bench.load_cores(1)[:1]
    where = f"trtype:TCP adrfam:IPv4 traddr:127.0.0.1 trsvcid:{port} subnqn:{NQN}"
    command = [
        perf, "-r", where, "-c", f"[{core_list(cores)}]", "-s", SPDK_MEMORY_MIB,
        "-q", load.depth, "-o", load.size, "-t", seconds,
        "-w", "randread" if load.read_percent else "randwrite",
    ]  # fmt: skip
    return output_of(command, cores, seconds)


@dataclass(frozen=True)
class _Counters:
    seconds: float
    requests: int
    cpu_seconds: float
    busy_seconds: float


@dataclass(frozen=True)
class _Served:
    bench: Bench
    perf: Path
    client: Client
    pid: int
    port: int

    def _counters(self) -> _Counters:
        (stats,) = self.client.call("bdev_get_iostat", {})["bdevs"]
        reactors = self.client.call("framework_get_reactors", {})
        busy = sum(each["busy"] for each in reactors["reactors"]) / reactors["tick_rate"]
        requests = stats["num_read_ops"] + stats["num_write_ops"]
        return _Counters(time.monotonic(), requests, cpu_seconds(self.pid), busy)

    def measure(self, load: Load) -> Sample:
        """By the target's own counters, in the middle of the client's run."""
        setting, idle = self.bench.setting, self._counters().requests
        with ThreadPoolExecutor() as pool:
            seconds = math.ceil(setting.seconds + 2 * setting.warmup_seconds)
            run = pool.submit(run_nvme_perf, self.bench, self.perf, self.port, load, seconds)
            while not run.done() and self._counters().requests == idle:
                time.sleep(POLL_S)
            time.sleep(setting.warmup_seconds)
            first = self._counters()
            time.sleep(setting.seconds)
            last = self._counters()
            total = re.search(r"^Total\s*:\s+\S+\s+\S+\s+([\d.]+)", run.result(), re.MULTILINE)
        requests = last.requests - first.requests
        if not total or not requests:
            raise BenchError(f"{self.perf.name} made no requests")
        iops = requests / (last.seconds - first.seconds)
        return Sample(
            iops,
            iops,
            float(total[1]),
            cpu_us=1e6 * (last.cpu_seconds - first.cpu_seconds) / requests,
            busy_us=1e6 * (last.busy_seconds - first.busy_seconds) / requests,
        )


@contextmanager
def serve_null_bdev(bench: Bench, target: RpcTarget) -> Iterator[tuple[Client, int, int]]:
    """On the first core. Gives the target's client, its process ID and its port."""
    with tempfile.TemporaryDirectory(dir=bench.scratch) as name:
        folder, port, cores = Path(name), free_port(), bench.cores[:1]
        address = {"trtype": "TCP", "adrfam": "IPv4", "traddr": "127.0.0.1"}
        listener = {"nqn": NQN, "listen_address": {**address, "trsvcid": str(port)}}
        config = write_config(
            folder / "config.json",
            bdev=[null_bdev("Null", bench.disk_mib)],
            nvmf=[
                ("nvmf_create_transport", {"trtype": "TCP"}),
                ("nvmf_create_subsystem", {"nqn": NQN, "allow_any_host": True}),
                ("nvmf_subsystem_add_ns", {"nqn": NQN, "namespace": {"bdev_name": "Null"}}),
                ("nvmf_subsystem_add_listener", listener),
            ],
        )
        command = [
            target.program, "--disable-cpumask-locks", "-u", "-r", folder / "rpc",
            "-m", f"[{core_list(cores)}]", "-c", config,
            *(["-s", SPDK_MEMORY_MIB] * target.is_spdk),
        ]  # fmt: skip
        client = Client(str(folder / "rpc"), timeout_s=PATIENCE_S)
        with client, server(command, cores, folder, lambda: answers(client)) as process:
            yield client, process.pid, port


@dataclass(frozen=True)
class _Contender:
    bench: Bench
    target: RpcTarget
    perf: Path

    @contextmanager
    def turn(self) -> Iterator[Measure]:
        with serve_null_bdev(self.bench, self.target) as served:
            yield _Served(self.bench, self.perf, *served).measure

    def close(self) -> None:
        """Nothing outlasts a turn."""


def nvme_tcp(field: Field, section: Section) -> None:
    if not field.nvme_perf:
        raise BenchError("the study nvme-tcp needs --spdk with the path of spdk_nvme_perf")
    bench, grid = field.bench, section.grid(field.bench.setting)
    targets = [t for t in field.targets if isinstance(t, RpcTarget) and "nvme" in t.exports]
    entries = [
        Entry(row, target.name, _Contender(bench, target, field.nvme_perf), load)
        for row, load in LOADS.items()
        for target in targets
    ]
    grid.race(entries, bench.setting.rounds)
    section.rates(grid, "Load")
    caption = "The target's CPU time for a request in µs, as all / without its empty polls:"
    section.details(grid, "Load", caption, ["cpu_us", "busy_us"])
