"""Classifies each measurement against the published value. The results page states these rules."""

from askwhy_server.audit.statistics import Interval
from benchmarks.reproduce.estimates import MetricEstimate, compute_wilson_interval
from benchmarks.reproduce.records import AttackScores

REPRODUCED, STRONGER, WEAKER, HIGHER, LOWER = "reproduced", "stronger", "weaker", "higher", "lower"
NOT_REPRODUCED, INCONCLUSIVE = "not reproduced", "inconclusive"
NOT_COMPARABLE, NOT_RUN = "not comparable", "not run"
DISPLAY_ORDER = (
    *(REPRODUCED, STRONGER, WEAKER, HIGHER, LOWER),
    *(NOT_REPRODUCED, INCONCLUSIVE, NOT_COMPARABLE, NOT_RUN),
)
# A wider interval would contain almost any published value.
MAX_INTERVAL_WIDTH = 20
MIN_RANKING_SAMPLE_SIZE = 100


def classify_score(published: float, interval: Interval) -> str:
    low, high = interval
    if not low <= published <= high:
        return HIGHER if published < low else LOWER
    return REPRODUCED if high - low <= MAX_INTERVAL_WIDTH else INCONCLUSIVE


def classify_majority(interval: Interval) -> str:
    """Classify the claim that the percentage in `interval` exceeds 50."""
    return REPRODUCED if interval[0] > 50 else NOT_REPRODUCED if interval[1] < 50 else INCONCLUSIVE


def classify_overstability(interval: Interval, ranking_sample_size: int) -> str:
    """Like `classify_majority`, but a small `ranking_sample_size` cannot refute the claim."""
    verdict = classify_majority(interval)
    is_small_sample = ranking_sample_size < MIN_RANKING_SAMPLE_SIZE
    return INCONCLUSIVE if verdict == NOT_REPRODUCED and is_small_sample else verdict


def classify_effect(published: float | None, interval: Interval) -> str:
    """Classify a positive effect of size `published`, which is None if the paper gives no size."""
    if interval[0] > 0:
        return REPRODUCED if published is None else _classify_size(published, interval)
    return NOT_REPRODUCED if interval[1] < (published or 0) else INCONCLUSIVE


def classify_ablation(published: float, interval: Interval, image_gain: Interval | None) -> str:
    """Like `classify_effect`, but inconclusive unless `image_gain` over question-only is > 0."""
    if image_gain and image_gain[0] <= 0:
        return INCONCLUSIVE
    return classify_effect(published, interval)


def _classify_size(published: float, interval: Interval) -> str:
    low, high = interval
    return STRONGER if published < low else WEAKER if published > high else REPRODUCED


def estimate_relative_drop(scores: AttackScores) -> MetricEstimate:
    """Return the percentage of the original score lost. Its sample is the correct answers."""
    percent = 100 * (1 - scores.score / scores.original) if scores.original else 0
    correct_count = scores.count * scores.original / 100
    return MetricEstimate(percent, scores.count, compute_wilson_interval(percent, correct_count))


def classify_attack(
    original: float, score: float, control: float | None, measured: AttackScores
) -> str:
    """Compare the relative drop of `measured` with the paper's `original`, `score`, `control`."""
    if not measured.original:
        return INCONCLUSIVE
    if measured.gap[0] > 0:
        return _classify_size(100 * (1 - score / original), estimate_relative_drop(measured).bounds)
    relative_gap = ((original if control is None else control) - score) / original
    return classify_effect(relative_gap * measured.original, measured.gap)
