"""Lays out each audit's overstability curve as one panel of an SVG image."""

from dataclasses import dataclass

import numpy as np

from askwhy_server.reporting.chart import Chart, build_chart
from benchmarks.reproduce.paper_a import CONTEXT_KINDS, estimate_relative_score
from benchmarks.reproduce.results import MODEL_TITLES, Results
from benchmarks.reproduce.studies import STUDIES


@dataclass(frozen=True)
class Panel:
    title: str
    chart: Chart
    band: list[tuple[float, float]]
    """The vertices of the confidence band's polygon."""


def build_panels(results: Results) -> list[Panel]:
    panels = []
    for model, title in MODEL_TITLES.items():
        record = results[model]
        if not record.overstability:
            continue
        published = STUDIES[CONTEXT_KINDS[model]].curve if model in CONTEXT_KINDS else {}
        chart = build_chart(record.overstability.curve, published.items())
        tick_ys, tick_values = zip(*chart.y_ticks, strict=True)
        lower_edge, upper_edge = [], []
        for x, _, _, point in chart.points:
            estimate = estimate_relative_score(record, point.score)
            low_y, high_y = np.interp(estimate.bounds, tick_values, tick_ys).tolist()
            lower_edge.append((x, round(low_y, 1)))
            upper_edge.append((x, round(high_y, 1)))
        band = lower_edge + upper_edge[::-1]
        panels.append(Panel(f"{title}, {estimate.count:,} questions", chart, band))
    return panels
