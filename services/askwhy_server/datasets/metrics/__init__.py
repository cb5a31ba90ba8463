"""The answer metrics, by name."""

from functools import partial

from askwhy.errors import InvalidInput
from askwhy_server.datasets.metrics import accuracy, squad
from askwhy_server.datasets.metrics.base import FreeTextMetric, Metric
from askwhy_server.datasets.metrics.denotations import (
    compute_denotation_accuracy,
    normalize_denotation,
)
from askwhy_server.datasets.metrics.free_text.contains import (
    compute_containment,
    normalize_free_text,
)

__all__ = ["METRICS", "FreeTextMetric", "Metric", "get_metric", "get_metric_title"]

_compute_word_f1 = partial(squad.compute_f1, tokenize=squad.split_words)
METRICS = {
    metric.identifier: metric
    for metric in (
        Metric("f1", squad.compute_f1, squad.normalize_answer),
        FreeTextMetric("contains", compute_containment, normalize_free_text),
        Metric("vqa", accuracy.compute_vqa_accuracy, accuracy.normalize_vqa_text),
        Metric("accuracy", accuracy.compute_accuracy, accuracy.normalize_answer),
        Metric("wtq", compute_denotation_accuracy, normalize_denotation),
        Metric("f1", _compute_word_f1, squad.split_words, variant="word-f1"),
    )
}
_TITLES = {
    "f1": "F1",
    "vqa": "VQA accuracy",
    "wtq": "accuracy",
    "contains": "contains score",
    "judge": "judged accuracy",
}


def get_metric(name: str) -> Metric:
    """Return the metric `name`, or raise InvalidInput with the valid names."""
    if name not in METRICS:
        raise InvalidInput(f"unknown metric {name[:30]!r}; use one of {', '.join(METRICS)}")
    return METRICS[name]


def get_metric_title(name: str) -> str:
    """Return the display name of the metric `name`, for use inside a sentence."""
    return _TITLES.get(name, name)
