"""Dataset readers, and the metrics that score a prediction against gold answers."""

from askwhy_server.datasets.dataset import Dataset, Example, summarise
from askwhy_server.datasets.formats import read_dataset
from askwhy_server.datasets.metrics import METRICS, Metric
from askwhy_server.datasets.metrics.squad import compute_exact_match

__all__ = [
    "METRICS",
    "Dataset",
    "Example",
    "Metric",
    "compute_exact_match",
    "read_dataset",
    "summarise",
]
