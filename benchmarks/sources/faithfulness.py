"""Measures source scores by real deletion: top-k drops and the linear datamodeling score."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy import stats

from benchmarks.sources.records import TaskRecord

TOP_COUNTS = (1, 3, 5)
SUBSET_COUNT = 24


def measure_faithfulness(record: TaskRecord, scores: np.ndarray) -> dict[str, float]:
    ranking, full_log_prob = np.argsort(-scores, kind="stable"), record.get_log_prob(())
    metrics = {
        f"Top-{count} drop": full_log_prob - record.get_log_prob(ranking[:count].tolist())
        for count in TOP_COUNTS
    }
    masks = np.random.default_rng(int(record.digest, 16)).random((SUBSET_COUNT, len(scores))) < 0.5
    log_probs = [record.get_log_prob(np.flatnonzero(~mask).tolist()) for mask in masks]
    correlation = stats.spearmanr(masks @ scores, log_probs).statistic
    return metrics | {"LDS": float(np.nan_to_num(correlation))}


def compare_metrics(
    actual: Sequence[Mapping[str, float]], peer: Sequence[Mapping[str, float]], peer_name: str
) -> list[dict[str, str]]:
    """A table row for each metric, with a paired bootstrap interval over the questions."""
    rows, samples = [], np.random.default_rng(0).integers(len(actual), size=(10_000, len(actual)))
    for name in actual[0]:
        ours, theirs = (np.array([metrics[name] for metrics in side]) for side in (actual, peer))
        combine, label = (np.divide, "ratio") if "drop" in name else (np.subtract, "difference")
        resampled = combine(ours[samples].mean(1), theirs[samples].mean(1))
        low, high = np.percentile(resampled, [2.5, 97.5])
        comparison = f"{label} {combine(ours.mean(), theirs.mean()):.2f} ({low:.2f} to {high:.2f})"
        means = {"askwhy": f"{ours.mean():.2f}", peer_name: f"{theirs.mean():.2f}"}
        rows.append({"": name, **means, "Paired, with 95% interval": comparison})
    return rows
