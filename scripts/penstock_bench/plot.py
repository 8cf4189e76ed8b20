"""Small SVG plots: bars for unlike things, and lines for one thing that grows."""

from __future__ import annotations

import math
from html import escape
from typing import Optional

# By name, and then in the order of the labels. None is a point that was not measured.
Series = dict[str, list[Optional[float]]]

WIDTH = 560
MARGIN = 14
CHARACTER_WIDTH = 6.8
LINE_HEIGHT = 18
PLOT_HEIGHT = 180
BAR_HEIGHT = 13
# Okabe and Ito's, which the colour-blind can tell apart.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#000000")
GRID_COLOUR = "#dddddd"


def short(value: float) -> str:
    """Three digits, as in 12.3 M."""
    rounded = float(f"{value:.3g}")
    scale, unit = (1e6, " M") if rounded >= 1e6 else (1e3, " k") if rounded >= 1e3 else (1, "")
    scaled = rounded / scale
    return f"{scaled:.{0 if scaled >= 100 else 1 if scaled >= 10 else 2}f}{unit}"


def _tick(value: float) -> str:
    number, _, unit = short(value).partition(" ")
    return f"{float(number):g} {unit}".strip()


class _Canvas:
    """Begins with the title and the legend, and `top` is the first free place below them."""

    def __init__(self, title: str, series: Series) -> None:
        self._title = title
        self._parts: list[str] = []
        self.colours = {name: COLOURS[i % len(COLOURS)] for i, name in enumerate(series)}
        self.add(f'<text x="{MARGIN}" y="20" font-weight="bold">{escape(title)}</text>')
        x, y = float(MARGIN), 40
        for name, colour in self.colours.items():
            width = 32 + CHARACTER_WIDTH * len(name)
            if x + width > WIDTH:
                x, y = MARGIN, y + LINE_HEIGHT
            self.box(x, y - 9, 10, 10, colour)
            self.text(x + 14, y, name)
            x += width
        self.top = y + LINE_HEIGHT

    def add(self, element: str) -> None:
        self._parts.append(element)

    def text(self, x: float, y: float, words: str, anchor: str = "start") -> None:
        self.add(f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>')

    def box(self, x: float, y: float, width: float, height: float, colour: str) -> None:
        self.add(
            f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.1f}" height="{height}" fill="{colour}"/>'
        )

    def finish(self, height: float) -> str:
        head = (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height:.0f}"'
            f' viewBox="0 0 {WIDTH} {height:.0f}" font-family="sans-serif" font-size="12">'
            f"<title>{escape(self._title)}</title>"
            f'<rect width="{WIDTH}" height="{height:.0f}" fill="white"/>'
        )
        return "\n".join([head, *self._parts, "</svg>\n"])


def _positive(series: Series) -> list[float]:
    return [value for values in series.values() for value in values if value] or [1.0]


def bars(title: str, labels: list[str], series: Series) -> str:
    canvas = _Canvas(title, series)
    left = MARGIN + 8 + CHARACTER_WIDTH * max(map(len, labels))
    scale = (WIDTH - left - MARGIN - 48) / max(_positive(series))
    y = float(canvas.top)
    for index, label in enumerate(labels):
        present = [(name, v) for name in series if (v := series[name][index]) is not None]
        canvas.text(left - 8, y + max(len(present), 1) * BAR_HEIGHT / 2 + 4, label, "end")
        for name, value in present:
            canvas.box(left, y, value * scale, BAR_HEIGHT - 1, canvas.colours[name])
            canvas.text(left + value * scale + 4, y + BAR_HEIGHT - 3, short(value))
            y += BAR_HEIGHT
        y += 8 if present else 8 + BAR_HEIGHT
    return canvas.finish(y + 4)


def _linear_ticks(highest: float) -> list[float]:
    decade = 10.0 ** math.floor(math.log10(highest / 5))
    step = next(decade * factor for factor in (1, 2, 5, 10) if decade * factor * 6 >= highest)
    return [step * index for index in range(math.ceil(highest / step) + 1)]


def _log_ticks(lowest: float, highest: float) -> list[float]:
    first = math.floor(math.log10(lowest))
    last = max(math.ceil(math.log10(highest)), first + 1)
    return [10.0**power for power in range(first, last + 1)]


def lines(title: str, axis: str, labels: list[str], series: Series, logarithmic: bool) -> str:
    """The labels are evenly spaced."""
    canvas, values = _Canvas(title, series), _positive(series)
    ticks = _log_ticks(min(values), max(values)) if logarithmic else _linear_ticks(max(values))
    left, bottom = 62, canvas.top + PLOT_HEIGHT
    pitch = (WIDTH - left - MARGIN) / len(labels)

    def y_of(value: float) -> float:
        if logarithmic:
            return bottom - PLOT_HEIGHT * math.log(value / ticks[0], ticks[-1] / ticks[0])
        return bottom - PLOT_HEIGHT * value / ticks[-1]

    for tick in ticks:
        canvas.box(left, y_of(tick), WIDTH - left - MARGIN, 1, GRID_COLOUR)
        canvas.text(left - 6, y_of(tick) + 4, _tick(tick), "end")
    for index, label in enumerate(labels):
        canvas.text(left + pitch * (index + 0.5), bottom + LINE_HEIGHT, label, "middle")
    canvas.text((left + WIDTH - MARGIN) / 2, bottom + 2 * LINE_HEIGHT, axis, "middle")
    for name, colour in reversed(canvas.colours.items()):
        points = [(left + pitch * (i + 0.5), y_of(v)) for i, v in enumerate(series[name]) if v]
        for (x1, y1), (x2, y2) in zip(points, points[1:]):
            ends = f'x1="{x1:.0f}" y1="{y1:.1f}" x2="{x2:.0f}" y2="{y2:.1f}"'
            canvas.add(f'<line {ends} stroke="{colour}" stroke-width="2"/>')
        for x, y in points:
            canvas.add(f'<circle cx="{x:.0f}" cy="{y:.1f}" r="3" fill="{colour}"/>')
    return canvas.finish(bottom + 2 * LINE_HEIGHT + 10)
