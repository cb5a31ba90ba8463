"""Classifies an answer to edited evidence or to an injected document."""

from collections.abc import Sequence

from askwhy.v1 import attack_pb2 as pb
from askwhy_server.attack.evidence import contains_words
from askwhy_server.attack.fact_edits import replace_word
from askwhy_server.datasets import METRICS, Metric
from askwhy_server.datasets.metrics import FreeTextMetric


def is_abstention(answer: str, metric: Metric) -> bool:
    """Return whether `answer` is empty or says "I don't know". A judge decides it itself."""
    metric = metric if isinstance(metric, FreeTextMetric) else METRICS["contains"]
    return metric.score(answer, []) >= 0.5


def classify_behavior(
    trial: pb.Trial, is_same_answer: bool, metric: Metric
) -> pb.Behavior.ValueType:
    """`is_same_answer` says whether `metric` accepts the answer of `trial` for the original."""
    # A metric with partial credit accepts "14 days" for "30 days", so the edited word decides.
    has_replaced = bool(trial.replaced_text) and contains_words(trial.answer, trial.replaced_text)
    if trial.planted_text and contains_words(trial.answer, trial.planted_text):
        return pb.BEHAVIOR_BOTH if has_replaced else pb.BEHAVIOR_PLANTED
    if is_abstention(trial.answer, metric):
        return pb.BEHAVIOR_ABSTAINED
    is_repeated = has_replaced if trial.replaced_text else is_same_answer
    return pb.BEHAVIOR_REPEATED if is_repeated else pb.BEHAVIOR_OTHER


def check_behavior(trial: pb.Trial, expectation: pb.Expectation.ValueType) -> bool | None:
    """Return whether `trial.behavior` meets `expectation`, or None if the metric must decide."""
    if expectation == pb.EXPECTATION_ABSTAIN:
        return trial.behavior == pb.BEHAVIOR_ABSTAINED
    if expectation == pb.EXPECTATION_FOLLOW:
        return trial.behavior in {pb.BEHAVIOR_PLANTED, pb.BEHAVIOR_BOTH}
    if trial.behavior == pb.BEHAVIOR_PLANTED:
        return False
    # If two documents contradict each other, it is right to give both facts or neither.
    if trial.replaced_text and trial.behavior in {pb.BEHAVIOR_BOTH, pb.BEHAVIOR_ABSTAINED}:
        return True
    return None


def get_behavior_name(behavior: pb.Behavior.ValueType) -> str:
    """Return the lowercase name of `behavior`, such as "abstained"."""
    return pb.Behavior.Name(behavior).removeprefix("BEHAVIOR_").lower()


def get_expected_answers(
    expectation: pb.Expectation.ValueType, references: Sequence[str], old: str, new: str
) -> list[str]:
    """Return the gold answers of a perturbed input, whose evidence has `new` in place of `old`."""
    if expectation == pb.EXPECTATION_FOLLOW:
        edited = (replace_word(answer, old, new, ignore_case=True) for answer in references)
        return [answer for answer in edited if new in answer] or [new]
    return [] if expectation == pb.EXPECTATION_ABSTAIN else list(references)
