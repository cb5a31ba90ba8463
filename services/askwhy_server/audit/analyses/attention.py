"""Tests the faithfulness of a network's word attention against attribution and word deletion.

Attention is unsigned, so it is compared with absolute attribution scores and absolute changes of
the answer's probability.
"""

from collections import defaultdict

import numpy as np
import scipy  # It imports `scipy.stats`, which is slow, on first access.
from msgspec import Struct
from numpy.typing import NDArray

from askwhy.v1.attribution_pb2 import Explanation, Step
from askwhy_server.attack.vocabulary import is_word
from askwhy_server.audit.analyses.base import Analysis, SummaryFields
from askwhy_server.audit.run_directory import Record
from askwhy_server.audit.statistics import Estimate, Mean

ATTENTION, ATTRIBUTION, CHOICE_ATTRIBUTION = "attention", "attribution", "choice-attribution"
_PREDICTORS = ATTENTION, ATTRIBUTION, CHOICE_ATTRIBUTION
# If no deletion changes the probability by this much, the ranking of the deletions is noise.
_MIN_DELETION_EFFECT = 0.01

FloatArray = NDArray[np.float64]


class AgreementMetrics(Struct, frozen=True):
    correlation: Estimate | None
    """Spearman's rank correlation over a question's words, times 100."""
    same_top_word: Estimate | None


class PredictorMetrics(Struct, frozen=True):
    """How well one word weighting predicts the effect of deleting each word."""

    correlation: Estimate | None
    top_word_effect: Estimate | None
    """The absolute change of the answer's probability without the top word, in points."""


class AttentionMetrics(Struct, frozen=True):
    with_answer: AgreementMetrics
    """The attention summed over all steps, against the answer's attribution."""
    with_choices: AgreementMetrics
    """Each significant step's attention against that step's attribution, averaged per question."""
    forecasts: dict[str, PredictorMetrics]
    any_word_effect: Estimate | None
    advantage: PredictorMetrics
    """Attribution minus attention, paired by question."""
    better: str
    """The predictor that is significantly better on a measure and worse on none, or "neither"."""


def compute_rank_correlation(x: FloatArray, y: FloatArray) -> float:
    """Return Spearman's rank correlation of `x` and `y`, or 0 if either is constant."""
    return float(scipy.stats.spearmanr(x, y).statistic) if np.ptp(x) and np.ptp(y) else 0.0


class AttentionAnalysis(Analysis):
    def __init__(self) -> None:
        self._correlations: defaultdict[str, Mean] = defaultdict(Mean)
        self._top_word_values: defaultdict[str, Mean] = defaultdict(Mean)

    def update(self, record: Record) -> None:
        explanation = record.report.explanation
        steps = [step for step in explanation.steps if step.attention]
        word_mask = np.array([is_word(word.text) for word in explanation.words])
        if not steps or word_mask.sum() < 2:
            return

        def get_magnitudes(target: Explanation | Step) -> FloatArray:
            return np.asarray([abs(word.score) for word in target.words])[word_mask]

        attention = np.array([step.attention[:] for step in steps])[:, word_mask]  # [step, word]
        weights = {
            ATTENTION: attention.sum(0),
            ATTRIBUTION: get_magnitudes(explanation),
            CHOICE_ATTRIBUTION: np.sum([get_magnitudes(step) for step in explanation.steps], 0),
        }
        self._update_agreement("answer", [(weights[ATTENTION], weights[ATTRIBUTION])])
        rows = zip(attention, steps, strict=True)
        pairs = [(row, get_magnitudes(step)) for row, step in rows if step.significant]
        self._update_agreement("choices", pairs)
        if probabilities := [deletion.probability for deletion in record.report.deletions]:
            effects = np.abs(explanation.probability - np.array(probabilities))
            self._update_predictors(weights, effects)

    def _update_agreement(self, name: str, pairs: list[tuple[FloatArray, FloatArray]]) -> None:
        if pairs := [(x, y) for x, y in pairs if np.ptp(x) and np.ptp(y)]:
            correlations = [compute_rank_correlation(x, y) for x, y in pairs]
            is_same_top_word = [x.argmax() == y.argmax() for x, y in pairs]
            self._correlations[name].add(float(np.mean(correlations)))
            self._top_word_values[name].add(float(np.mean(is_same_top_word)))

    def _update_predictors(self, weights: dict[str, FloatArray], effects: FloatArray) -> None:
        """Score each predictor's `weights` [word] against the deletion `effects` [word]."""

        def add_values(means: defaultdict[str, Mean], values: dict[str, float]) -> None:
            values["advantage"] = values[ATTRIBUTION] - values[ATTENTION]
            for name, value in values.items():
                means[name].add(value)

        self._top_word_values["any_word"].add(float(effects.mean()))
        # Tied top words are averaged, so that uniform attention scores as a random word does.
        top_effects = {name: float(effects[x == x.max()].mean()) for name, x in weights.items()}
        add_values(self._top_word_values, top_effects)
        if effects.max() >= _MIN_DELETION_EFFECT:
            values = {name: compute_rank_correlation(x, effects) for name, x in weights.items()}
            add_values(self._correlations, values)

    def compute(self) -> SummaryFields:
        if not self._top_word_values:
            return {"attention": None}
        advantage = self._compute_estimates("advantage")
        is_better = any(estimate.interval[0] > 0 for estimate in advantage if estimate)
        is_worse = any(estimate.interval[1] < 0 for estimate in advantage if estimate)
        predictors = {
            name: PredictorMetrics(*self._compute_estimates(name)) for name in _PREDICTORS
        }
        metrics = AttentionMetrics(
            with_answer=AgreementMetrics(*self._compute_estimates("answer")),
            with_choices=AgreementMetrics(*self._compute_estimates("choices")),
            forecasts=predictors,
            any_word_effect=self._compute_estimates("any_word")[1],
            advantage=PredictorMetrics(*advantage),
            better="neither" if is_better == is_worse else ATTRIBUTION if is_better else ATTENTION,
        )
        return {"attention": metrics}

    def _compute_estimates(self, name: str) -> tuple[Estimate | None, Estimate | None]:
        """Return the estimates of the correlation and of the top-word measure of `name`."""
        is_difference = name == "advantage"
        return (
            self._correlations[name].compute_estimate((-2, 2) if is_difference else (-1, 1)),
            self._top_word_values[name].compute_estimate((-1, 1) if is_difference else (0, 1)),
        )
