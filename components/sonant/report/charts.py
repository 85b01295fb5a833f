"""Computes line chart coordinates as percentages of the plot area, for responsive SVG."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

MAX_LINES = 4
MAX_POINTS = 200
# Chart title -> pattern of its metric columns. A column is plotted in the first chart that matches.
_CHART_PATTERNS = {
    "Training loss": r"((token|phone|regression|cluster)_)?loss",
    "Dev error rate, %": r"dev_.*(wer|cer|per)",
    "Dev loss": r"dev_.*loss",
    "Linear probe PER, %": r"probe_per",
    "Standard deviation over frames": r".*_std",
    "Fractions": r"(?!dev_blank).*_(share|accuracy)",
    "Other losses": r".*_loss",
}

Tick = tuple[float, str]


class Line(NamedTuple):
    name: str
    points: list[tuple[float, float]]
    last_value: float


class Chart(NamedTuple):
    title: str
    lines: list[Line]
    x_ticks: list[Tick]
    y_ticks: list[Tick]


def build_charts(history: pd.DataFrame) -> Iterator[Chart]:
    values = history.set_index("step").select_dtypes("number").replace([np.inf, -np.inf], np.nan)
    values = values.dropna(axis=1, how="all")
    for title, pattern in _CHART_PATTERNS.items():
        matched = values.filter(regex=f"^({pattern})$")
        for first in range(0, matched.shape[1], MAX_LINES):
            yield _build_chart(title, matched.iloc[:, first : first + MAX_LINES])
        values = values.drop(columns=matched.columns)


def _build_chart(title: str, values: pd.DataFrame) -> Chart:
    low, high = float(values.min().min()), float(values.max().max())
    is_log_scale = low > 0 and high > 30 * low and "loss" in title
    y_values = _compute_log_ticks(low, high) if is_log_scale else compute_linear_ticks(min(low, 0), high)
    last_step = max(values.index.max(), 1)
    scale_x = _make_scale(0, last_step)
    scale_y = _make_scale(y_values[-1], y_values[0], math.log if is_log_scale else float)
    lines = [
        Line(
            str(name).replace("_", " "),
            [(scale_x(step), scale_y(value)) for step, value in _downsample_points(column.dropna())],
            column.dropna().iloc[-1],
        )
        for name, column in values.items()
    ]
    x_ticks = [
        (scale_x(step), _format_tick(step))
        for step in compute_linear_ticks(0, last_step)
        if step <= last_step
    ]
    y_ticks = [(scale_y(value), _format_tick(value)) for value in y_values]
    return Chart(f"{title}, log scale" if is_log_scale else title, lines, x_ticks, y_ticks)


def compute_linear_ticks(low: float, high: float) -> list[float]:
    """At most six evenly spaced round numbers that enclose the range."""
    span = high - low or 1
    unit = 10 ** math.floor(math.log10(span / 5))
    spacing = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor * 5 >= span)
    return [
        spacing * count for count in range(math.floor(low / spacing), math.ceil((low + span) / spacing) + 1)
    ]


def _compute_log_ticks(low: float, high: float) -> list[float]:
    first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
    step = math.ceil((last - first) / 5)
    return [10.0**power for power in range(first, last + step, step)]


def _make_scale(
    start: float, end: float, transform: Callable[[float], float] = float
) -> Callable[[float], float]:
    return lambda value: round(
        100 * (transform(value) - transform(start)) / (transform(end) - transform(start)), 1
    )


def _downsample_points(column: pd.Series) -> np.ndarray:
    """Returns [points, 2] of (step, value), averaging adjacent points down to `MAX_POINTS`."""
    points = np.stack([column.index, column], 1)
    return np.stack([part.mean(0) for part in np.array_split(points, min(len(points), MAX_POINTS))])


def _format_tick(value: float) -> str:
    return f"{value / 1000:g}k" if value >= 1000 else f"{value:g}"
