"""Figures to coordinates, for the page's template to draw as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

Point = tuple[float, float]

LEFT, RIGHT, TOP, BOTTOM = 38, 346, 10, 168  # of the plot, in a view of 360 by 206
MOST_TICKS = 5
MARKED = 20  # points; a longer line gets no dots


@dataclass(frozen=True)
class Line:
    name: str
    colour: int
    points: list[Point]

    @property
    def path(self) -> str:
        return " ".join(f"{x:.1f},{y:.1f}" for x, y in self.points)

    @property
    def dots(self) -> list[Point]:
        return self.points if len(self.points) <= MARKED else []


@dataclass(frozen=True)
class Chart:
    title: str
    axis: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def ticks(low: float, high: float, least: float = 1e-3) -> list[float]:
    """Round values that cover the range, at least `least` apart."""
    rough = max((high - low) / MOST_TICKS, least)
    unit = 10 ** math.floor(math.log10(rough))
    step = next(n * unit for n in (1, 2, 5, 10) if n * unit >= rough)
    first = math.floor(low / step)
    last = max(first + 1, math.ceil(high / step))
    return [n * step for n in range(first, last + 1)]


def label(value: float) -> str:
    return f"{value / 1000:g}k" if value >= 10_000 else f"{value:g}"


def line_chart(
    title: str, axis: str, lines: Sequence[Line], floor: float | None = None, doubling: bool = False
) -> Chart | None:
    """The values start at `floor`. With `doubling`, each step to the right doubles."""
    lines = [line for line in lines if line.points]
    if not lines:
        return None
    axis_value = math.log2 if doubling else float
    xs = [axis_value(x) for line in lines for x, _ in line.points]
    ys = [y for line in lines for _, y in line.points]
    x_ticks = ticks(min(xs), max(xs), least=1)
    y_ticks = ticks(min(ys) if floor is None else floor, max(ys))

    def x_of(value: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (value - x_ticks[0]) / (x_ticks[-1] - x_ticks[0]), 1)

    def y_of(value: float) -> float:
        return round(BOTTOM + (TOP - BOTTOM) * (value - y_ticks[0]) / (y_ticks[-1] - y_ticks[0]), 1)

    placed = []
    for line in lines:
        points = [(x_of(axis_value(x)), y_of(y)) for x, y in line.points]
        placed.append(Line(line.name, line.colour, points))
    return Chart(
        title=title,
        axis=axis,
        lines=placed,
        x_ticks=[(x_of(x), f"{2**x:,.0f}" if doubling else label(x)) for x in x_ticks],
        y_ticks=[(y_of(y), label(round(y, 6))) for y in y_ticks],
    )
