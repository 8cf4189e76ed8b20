"""A study's results as Markdown, and their place in a page."""

from __future__ import annotations

import json
import re
import statistics
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from . import plot
from .model import BenchError, Setting
from .race import Grid

ABSENT = "–"
PLOT_FOLDER = "plots"
SPDK_COLUMNS = ("SPDK", "bdevperf")
METRIC_NAMES = {
    "iops": "IOPS",
    "slowest_iops": "IOPS of the slowest guest",
    "mean_us": "Mean latency, µs",
    "cpu_percent": "Percent of a core",
    "p50_us": "Median latency, µs",
    "p99_us": "99th percentile latency, µs",
    "p999_us": "99.9th percentile latency, µs",
}


def _number(value: float | None) -> str:
    return ABSENT if value is None else plot.short(value)


def microseconds(value: float | None) -> str:
    return f"{float(f'{value:.3g}'):,.0f}" if value and value >= 100 else _number(value)


def _ratio(ratios: list[float]) -> str:
    if not ratios:
        return ABSENT
    spread = f" ({plot.short(min(ratios))}–{plot.short(max(ratios))})" if len(ratios) > 1 else ""
    return f"**{plot.short(statistics.median(ratios))}×**{spread}"


def spread(values: list[float]) -> str:
    median, least, most = (plot.short(pick(values)) for pick in (statistics.median, min, max))
    return f"{median} ({least}–{most})"


def table(head: Sequence[str], rows: Sequence[Sequence[str]], align: str = "--:") -> str:
    lines = [head, ["---", *[align] * (len(head) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def update_summary(page: Path, headlines: dict[str, str]) -> None:
    """Replaces the table rows that have these labels. A missing one follows the one before."""
    lines, place = page.read_text(encoding="utf-8").split("\n"), None
    for label, figure in headlines.items():
        found = [n for n, line in enumerate(lines) if line.startswith(f"| {label} |")]
        if found:
            place = found[0]
        elif place is None:
            raise BenchError(f"{page} has no table row that begins '| {label} |'")
        else:
            place += 1
            lines.insert(place, "")
        lines[place] = f"| {label} | {figure} |"
    page.write_text("\n".join(lines), encoding="utf-8")


class Section:
    """One study's tables and plots."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.blocks: list[str] = []
        self.plots: dict[str, str] = {}
        self.grids: list[Grid] = []
        self.headlines: dict[str, str] = {}
        self._method = ""

    @property
    def failures(self) -> list[str]:
        return [failure for grid in self.grids for failure in grid.failures]

    def grid(self, setting: Setting) -> Grid:
        rounds = f"The median of {setting.rounds} rounds" if setting.rounds > 1 else "One round"
        self._method = f"{rounds} of {setting.seconds:g} s."
        self.grids.append(Grid())
        return self.grids[-1]

    def rates(self, grid: Grid, axis: str, unit: str = "IOPS") -> None:
        """Each column's IOPS, and the first's over each of the others'."""
        first, *others = grid.columns
        rows = [
            [
                row,
                *(_number(grid.median(row, column, "iops")) for column in grid.columns),
                *(_ratio(grid.ratios((row, first), (row, other), "iops")) for other in others),
            ]
            for row in grid.rows
        ]
        head = [axis, f"{first}, {unit}", *others, *(f"Against {other}" for other in others)]
        self.blocks.append(table(head, rows))

    def row_ratios(self, grid: Grid, pairs: dict[str, tuple[str, str]]) -> None:
        """Within each column, one row's IOPS over another's."""
        cells = {
            column: [
                _ratio(grid.ratios((over, column), (under, column), "iops"))
                for over, under in pairs.values()
            ]
            for column in grid.columns
        }
        cells = {column: texts for column, texts in cells.items() if set(texts) - {ABSENT}}
        if cells:
            self.blocks.append(table(["Ratio of IOPS", *cells], list(zip(pairs, *cells.values()))))

    def details(self, grid: Grid, axis: str, caption: str, metrics: Sequence[str]) -> None:
        def cell(row: str, column: str) -> str:
            return " / ".join(
                (microseconds if metric.endswith("_us") else _number)(
                    grid.median(row, column, metric)
                )
                for metric in metrics
            )

        rows = [[row, *(cell(row, column) for column in grid.columns)] for row in grid.rows]
        self.blocks += [caption, table([axis, *grid.columns], rows)]

    def latencies(self, grid: Grid, axis: str) -> None:
        caption = "Latency in µs, as mean / 99th / 99.9th percentile:"
        self.details(grid, axis, caption, ["mean_us", "p99_us", "p999_us"])

    def plot(self, grid: Grid, subject: str, metric: str = "iops", axis: str = "") -> None:
        """Lines where the rows lie along an axis, and otherwise bars."""
        title = f"{METRIC_NAMES[metric]}: {subject}"
        series = {
            column: [grid.median(row, column, metric) for row in grid.rows]
            for column in grid.columns
        }
        path = f"{PLOT_FOLDER}/{self.name}-{len(self.plots) + 1}.svg"
        if axis:
            self.plots[path] = plot.lines(title, axis, grid.rows, series, metric.endswith("_us"))
        else:
            self.plots[path] = plot.bars(title, grid.rows, series)
        self.blocks.append(f"![{title}]({path})")

    def headline(self, label: str, grid: Grid, rows: Sequence[str]) -> None:
        """For a summary: the ratios to SPDK in one or two rows, or their range in more."""
        theirs = next((column for column in grid.columns if column in SPDK_COLUMNS), "")
        rounds = [grid.ratios((row, grid.columns[0]), (row, theirs), "iops") for row in rows]
        if not all(rounds):
            return
        ratios = [statistics.median(each) for each in rounds]
        shown, joint = ([min(ratios), max(ratios)], " to ") if len(rows) > 2 else (ratios, ", ")
        self.headlines[label] = joint.join(f"{ratio:.1f}" for ratio in shown)

    def publish(self, page: Path, heading: str) -> str:
        """Replaces what lies between the page's marks for this section, or adds it at the end."""
        failed = [f"Failed, and so incomplete: {'; '.join(self.failures)}."] * bool(self.failures)
        body = "\n\n".join(filter(None, [*self.blocks, self._method, *failed]))
        begin, end = f"<!-- bench.py: {self.name} -->", "<!-- end -->"
        marked = f"{begin}\n\n{body}\n\n{end}"
        text = page.read_text(encoding="utf-8") if page.exists() else "# Measurements\n"
        text, found = re.subn(f"{re.escape(begin)}.*?{end}", lambda _: marked, text, flags=re.S)
        (page.parent / PLOT_FOLDER).mkdir(parents=True, exist_ok=True)
        for stale in (page.parent / PLOT_FOLDER).glob(f"{self.name}-[0-9].svg"):
            stale.unlink()
        for path, svg in self.plots.items():
            (page.parent / path).write_text(svg, encoding="utf-8")
        page.write_text(text if found else f"{text}\n## {heading}\n\n{marked}\n", encoding="utf-8")
        return body

    def samples(self) -> list[str]:
        """One line of JSON for each measurement."""
        return [
            json.dumps({"study": self.name, "row": row, "column": column, **asdict(sample)})
            for grid in self.grids
            for (row, column), samples in grid.cells.items()
            for sample in samples
        ]
