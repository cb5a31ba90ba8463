"""Diagnostics of a model's reliance on the question (docs/reproduction/attack-results.md)."""

from askwhy.v1.attribution_pb2 import Explanation, Trust


def compute_trust_signals(explanation: Explanation) -> Trust:
    probability_gain = max(0.0, explanation.probability - explanation.baseline_probability)
    return Trust(
        same_as_baseline=explanation.answer.casefold() == explanation.baseline_answer.casefold(),
        question_reliance=probability_gain / explanation.probability if probability_gain else 0.0,
    )
