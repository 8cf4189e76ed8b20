"""The study of mirrors."""

from __future__ import annotations

from .model import Layout, Load
from .race import Field
from .report import Section


def raid1(field: Field, section: Section) -> None:
    grid, mirror = section.grid(field.bench.setting), Layout(store="raid1")
    mixes = {"Reads": 100, "70% reads": 70, "Writes": 0}
    field.race(grid, {mix: (mirror, Load(128, read_percent=mixes[mix])) for mix in mixes})
    section.rates(grid, "Load")
    section.plot(grid, "4 KiB at depth 128, on a mirror of two null bdevs")
    section.headline(
        "RAID-1 on two null bdevs, depth 128: reads, 70% reads, writes", grid, grid.rows
    )
