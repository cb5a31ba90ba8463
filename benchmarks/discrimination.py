"""Measures how well a signal predicts a binary label, alone and beyond another signal."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit
from scipy.stats import rankdata

FloatArray = NDArray[np.float64]


def compute_auc(scores: FloatArray, labels: FloatArray) -> float:
    """Return the area under the ROC curve of `scores` for the binary `labels`."""
    positive_count = labels.sum()
    u_statistic = rankdata(scores)[labels == 1].sum() - positive_count * (positive_count + 1) / 2
    return float(u_statistic / (positive_count * (len(labels) - positive_count)))


def cross_validate(features: FloatArray, labels: FloatArray) -> FloatArray:
    """Return out-of-fold logits of a stratified 10-fold logistic regression on feature ranks.

    `features` has shape `(sample_count, feature_count)`, and `labels` shape `(sample_count,)`.
    """
    ranks = rankdata(features, axis=0) / len(labels) - 0.5
    design = np.column_stack([np.ones(len(labels)), 3 * ranks])
    folds, logits = np.empty(len(labels), int), np.zeros(len(labels))
    folds[np.argsort(labels, kind="stable")] = np.arange(len(labels)) % 10
    for fold in range(10):
        inputs, targets = design[folds != fold], labels[folds != fold]
        weights = np.zeros(design.shape[1])
        for _ in range(15):  # Newton's method, with an L2 penalty of 1 on the weights.
            probabilities = expit(inputs @ weights)
            variances = probabilities * (1 - probabilities)
            hessian = (inputs.T * variances) @ inputs + np.eye(len(weights))
            weights += np.linalg.solve(hessian, inputs.T @ (targets - probabilities) - weights)
        logits[folds == fold] = design[folds == fold] @ weights
    return logits


def compute_auc_gain(
    signal: FloatArray, baseline: FloatArray, labels: FloatArray
) -> tuple[float, float, float]:
    """Return the cross-validated AUC that `signal` adds to `baseline`, and its 95% interval."""
    baseline_logits = cross_validate(baseline[:, None], labels)
    logits = cross_validate(np.column_stack([baseline, signal]), labels)
    return bootstrap_statistic(
        lambda rows: (
            compute_auc(logits[rows], labels[rows])
            - compute_auc(baseline_logits[rows], labels[rows])
        ),
        len(labels),
    )


def bootstrap_statistic(
    statistic: Callable[[NDArray[np.int64]], float], count: int
) -> tuple[float, float, float]:
    """Return `statistic` of all `count` row indices, and its 95% percentile interval."""
    resamples = np.random.default_rng(0).integers(count, size=(1_000, count))
    low, high = np.nanquantile(list(map(statistic, resamples)), [0.025, 0.975])
    return statistic(np.arange(count)), low, high
