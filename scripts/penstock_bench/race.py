"""Measuring in alternating rounds.

A machine's speed drifts, so rates from different moments cannot be compared. Those that are to be
compared take turns in each round, and a ratio is the median of the rounds' own ratios.
"""

from __future__ import annotations

import signal
import statistics
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from .guests import guest_load
from .loads import SocketLoad
from .model import Bench, BenchError, Contender, Layout, Load, Measure, Sample
from .targets import Served, Target


class Stand:
    """A target that serves a layout. Between its turns it is frozen or, with drives, ended."""

    def __init__(self, bench: Bench, target: Target, layout: Layout) -> None:
        self._bench, self._target, self._layout = bench, target, layout
        self._stack = ExitStack()
        self._served = Served()
        self._measure: Measure | None = None

    def _start(self) -> Measure:
        bench, layout, stack = self._bench, self._layout, self._stack
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=bench.scratch)))
        self._served = stack.enter_context(self._target.serve(bench, layout, folder))
        sockets = SocketLoad(bench, layout, self._served)
        if self._served.sockets and (bench.drives or layout.store in ("lvol", "luks")):
            sockets.fill()
        if bench.guests:
            return stack.enter_context(guest_load(bench, layout, self._served))
        return sockets.measure

    def _signal(self, number: int) -> None:
        if self._served.process:
            self._served.process.send_signal(number)

    @contextmanager
    def turn(self) -> Iterator[Measure]:
        self._measure = self._measure or self._start()
        self._signal(signal.SIGCONT)
        yield self._measure
        if self._bench.drives:
            self.close()
        else:
            self._signal(signal.SIGSTOP)

    def close(self) -> None:
        self._stack.close()
        self._served, self._measure = Served(), None


@dataclass(frozen=True)
class Entry:
    row: str
    column: str
    contender: Contender
    load: Load


@dataclass
class Grid:
    """Each round's sample, by row and column."""

    cells: dict[tuple[str, str], list[Sample]] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)

    @property
    def rows(self) -> list[str]:
        return list(dict.fromkeys(row for row, _ in self.cells))

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for _, column in self.cells))

    def values(self, row: str, column: str, metric: str) -> list[float]:
        return [getattr(sample, metric) for sample in self.cells.get((row, column), [])]

    def median(self, row: str, column: str, metric: str) -> float | None:
        values = self.values(row, column, metric)
        return statistics.median(values) if values else None

    def ratios(self, over: tuple[str, str], under: tuple[str, str], metric: str) -> list[float]:
        pairs = zip(self.values(*over, metric), self.values(*under, metric))
        return [above / below for above, below in pairs if below]

    def race(self, entries: list[Entry], rounds: int) -> None:
        """A contender that fails is left out from then on, so that the rest are measured."""
        for entry in entries:
            self.cells[entry.row, entry.column] = []
        with ExitStack() as stack:
            for entry in entries:
                stack.callback(entry.contender.close)
            failed: set[int] = set()
            for number in range(rounds):
                # Each goes first as often as last.
                for entry in entries[:: -1 if number % 2 else 1]:
                    if id(entry.contender) not in failed and not self._measure(entry):
                        failed.add(id(entry.contender))

    def _measure(self, entry: Entry) -> bool:
        try:
            with entry.contender.turn() as measure:
                self.cells[entry.row, entry.column].append(measure(entry.load))
        except (BenchError, OSError) as error:
            entry.contender.close()
            self.failures.append(f"{entry.column}, {entry.row}")
            print(f"bench.py: {self.failures[-1]}: {error}", file=sys.stderr)
            return False
        return True


@dataclass(frozen=True)
class Field:
    """Who takes part. The first target is Penstock."""

    bench: Bench
    targets: list[Target]
    bdevperfs: dict[str, Path]
    nvme_perf: Path | None = None
    measured: set[tuple[Layout, Load]] = field(default_factory=set)

    def race(self, grid: Grid, rows: dict[str, tuple[Layout, Load]]) -> None:
        """Every target that can, in every row, all in the same rounds."""
        stands: dict[tuple[int, Layout], Stand] = {}
        entries = []
        for row, (layout, load) in rows.items():
            assert (layout, load) not in self.measured, "a case would get two different figures"
            self.measured.add((layout, load))
            for index, target in enumerate(self.targets):
                if target.takes(self.bench, layout):
                    stand = stands.setdefault((index, layout), Stand(self.bench, target, layout))
                    entries.append(Entry(row, target.name, stand, load))
        grid.race(entries, self.bench.setting.rounds)
