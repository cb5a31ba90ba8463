"""Computes the SVG coordinates of the overstability curve's points and axis ticks."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from askwhy_server.audit.analyses.overstability import CurvePoint

LEFT, RIGHT, TOP, BOTTOM = 48, 428, 16, 196
# A logarithmic axis has no 0, so vocabulary size 0 is drawn this far to the left of size 1.
_ZERO_OFFSET = 36
_X_TICKS = (0, 1, 3, 10, 30, 100, 300, 1_000, 3_000, 10_000)


class Chart(NamedTuple):
    points: list[tuple[float, float, float, CurvePoint]]
    """For each point: x, the y of `relative`, the y of `content_kept`, and the point itself."""
    reference_points: list[tuple[float, float]]
    """The x and y of the reference curve's points that are within the x range."""
    x_ticks: list[tuple[float, int]]
    y_ticks: list[tuple[float, int]]


def build_chart(curve: Sequence[CurvePoint], reference: Iterable[tuple[int, float]] = ()) -> Chart:
    """Lay out `curve`, and a `reference` curve of (vocabulary size, relative score) pairs."""
    max_size = max(2, curve[-1].words)
    y_max = 100 * math.ceil(max(100, *(point.relative or 0 for point in curve)) / 105)

    def get_x(size: int) -> float:
        log_axis_width = RIGHT - LEFT - _ZERO_OFFSET
        offset = math.log(size, max_size) * log_axis_width + _ZERO_OFFSET if size else 0
        return round(LEFT + offset, 1)

    def get_y(percent: float | None) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (percent or 0) / y_max, 1)

    return Chart(
        [
            (get_x(point.words), get_y(point.relative), get_y(point.content_kept), point)
            for point in curve
            if point.relative is not None
        ],
        [(get_x(size), get_y(score)) for size, score in reference if size <= max_size],
        [(get_x(size), size) for size in _X_TICKS if size <= max_size],
        [(get_y(percent), percent) for percent in range(0, y_max + 1, y_max // 4)],
    )
