"""Each initiator on one core, against the same target's null bdev over loopback on another."""

from __future__ import annotations

import math
import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from penstock_rpc.client import Client

from .loads import Perf
from .model import Bench, BenchError, Load, Measure, Sample, core_list
from .nvme_tcp import LOADS, NQN, run_nvme_perf, serve_null_bdev
from .process import PATIENCE_S, cpu_seconds, server
from .race import Entry, Field
from .report import Section
from .targets import Call, RpcTarget, answers

IDLE_PATHS = 16
IDLE_ROUNDS = 10  # its length, in measurements


def _attach(port: int, **more: object) -> Call:
    where = {"trtype": "TCP", "traddr": "127.0.0.1", "trsvcid": str(port), "subnqn": NQN}
    return "bdev_nvme_attach_controller", {"name": "Net", **where, **more}


@dataclass(frozen=True)
class _Contender:
    bench: Bench
    target: RpcTarget
    nvme_perf: Path | None  # or else the initiator is ours

    def _measure_spdk(self, program: Path, port: int, load: Load) -> Sample:
        seconds = math.ceil(self.bench.setting.seconds)
        output = run_nvme_perf(self.bench, program, port, load, seconds)
        if not (
            total := re.search(r"^Total\s*:\s+([\d.]+)\s+\S+\s+([\d.]+)", output, re.MULTILINE)
        ):
            raise BenchError(f"{program.name} printed no total")
        return Sample(float(total[1]), float(total[1]), float(total[2]))

    @contextmanager
    def turn(self) -> Iterator[Measure]:
        with serve_null_bdev(self.bench, self.target) as (_, _, port):
            if program := self.nvme_perf:
                yield lambda load: self._measure_spdk(program, port, load)
            else:
                with Perf(self.bench, [_attach(port)], self.bench.load_cores(1)[:1]).turn() as ours:
                    yield ours

    def close(self) -> None:
        """Nothing outlasts a turn."""


def _idle_cost(bench: Bench, penstock: RpcTarget) -> str:
    seconds, cores = IDLE_ROUNDS * bench.setting.seconds, bench.load_cores(1)[:1]
    with (
        serve_null_bdev(bench, penstock) as (_, _, port),
        tempfile.TemporaryDirectory(dir=bench.scratch) as name,
        Client(f"{name}/rpc", timeout_s=PATIENCE_S) as client,
    ):
        command = [penstock.program, "-r", f"{name}/rpc", "-m", f"[{core_list(cores)}]"]
        with server(command, cores, Path(name), lambda: answers(client)) as process:
            for number in range(IDLE_PATHS):
                client.call(*_attach(port, hostaddr=f"127.0.0.{number + 1}"))
            before = cpu_seconds(process.pid)
            time.sleep(seconds)
            percent = 100 * (cpu_seconds(process.pid) - before) / seconds
    used = f"{percent:.2f}% of a core over {seconds:g} s"
    return f"With {IDLE_PATHS} idle paths, the daemon used {used}."


def nvme_initiator(field: Field, section: Section) -> None:
    bench, grid = field.bench, section.grid(field.bench.setting)
    targets = [t for t in field.targets if isinstance(t, RpcTarget) and "nvme" in t.exports]
    initiators = {"Penstock": None, **({"SPDK": field.nvme_perf} if field.nvme_perf else {})}
    entries = [
        Entry(f"{target.name}: {row}", name, _Contender(bench, target, program), load)
        for target in targets
        for row, load in LOADS.items()
        for name, program in initiators.items()
    ]
    grid.race(entries, bench.setting.rounds)
    section.rates(grid, "Target and load")
    section.blocks.append(_idle_cost(bench, targets[0]))
