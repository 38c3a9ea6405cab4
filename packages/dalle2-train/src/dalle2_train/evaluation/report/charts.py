"""The geometry of a line chart; the template turns it into SVG."""

import math
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import NamedTuple

Point = tuple[float, float]

WIDTH, HEIGHT = 360, 190
LEFT, RIGHT, TOP, BOTTOM = 50, 344, 10, 166
MOST_POINTS = 200
MOST_DOTS = 30
LOG_SCALE_FROM = 20


class Line(NamedTuple):
    label: str
    points: list[Point]

    @property
    def dots(self) -> list[Point]:
        return self.points if len(self.points) <= MOST_DOTS else []


class Chart(NamedTuple):
    """Points and ticks are in the SVG's own units."""

    title: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def line_chart(title: str, series: dict[str, list[Point]], allow_log: bool = False) -> Chart | None:
    """Values against steps, by label. Returns `None` if there are no points."""
    series = {label: _thinned(points) for label, points in series.items() if points}
    if not series:
        return None
    steps, values = zip(*(point for points in series.values() for point in points), strict=True)
    low, high = min(values), max(values)
    logarithmic = allow_log and 0 < low * LOG_SCALE_FROM < high
    y_ticks = _log_ticks(low, high) if logarithmic else _ticks(low, high)
    x = _scale(0, max(*steps, 1), LEFT, RIGHT)
    y = _scale(min(low, y_ticks[0]), max(high, y_ticks[-1]), BOTTOM, TOP, logarithmic)
    return Chart(
        f"{title} (log scale)" if logarithmic else title,
        [Line(label, [(x(step), y(value)) for step, value in points]) for label, points in series.items()],
        [(x(tick), _short(tick)) for tick in _ticks(0, max(*steps, 4)) if tick <= max(steps)],
        [(y(tick), _short(tick)) for tick in y_ticks],
    )


def _thinned(points: Sequence[Point]) -> list[Point]:
    """Means over runs of neighbours, so that a chart's size does not grow with the training's length."""
    size = math.ceil(len(points) / MOST_POINTS)
    runs = (zip(*points[start : start + size], strict=True) for start in range(0, len(points), size))
    return [(fmean(steps), fmean(values)) for steps, values in runs]


def _scale(low: float, high: float, start: int, end: int, log: bool = False) -> Callable[[float], float]:
    warp = math.log if log else float
    stretch = (end - start) / (warp(high) - warp(low))
    return lambda value: round(start + stretch * (warp(value) - warp(low)), 1)


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers from `low` or below to `high` or above."""
    if high - low <= 1e-3 * abs(high) + 1e-30:
        pad = abs(high) / 10 or 1
        low, high = low - pad, high + pad
    unit = 10 ** math.floor(math.log10((high - low) / 4))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 5)
    return [index * gap for index in range(math.floor(low / gap), math.ceil(high / gap) + 1)]


def _log_ticks(low: float, high: float) -> list[float]:
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    factors = (1, 3) if len(powers) < 6 else (1,)
    ticks = [tick for power in powers for factor in factors if low <= (tick := factor * 10.0**power) <= high]
    return ticks[:: math.ceil(len(ticks) / 6)]


def _short(value: float) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1000 * size:
            return f"{value / size:.4g}{suffix}"
    return f"{value:.4g}"
