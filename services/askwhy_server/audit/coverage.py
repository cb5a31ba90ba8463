"""Finds the inputs that got no answer, and decides whether the others support a verdict."""

from collections.abc import Iterator

from askwhy.v1.attack_pb2 import AttackReport
from askwhy_server.model_client.retries import InputFailure

MAX_UNANSWERED_FRACTION = 0.05


def has_enough_answers(unanswered_count: int, total_count: int) -> bool:
    """Return whether at most 5% of `total_count` inputs, or one of several, have no answer."""
    limit = max(min(1, total_count - 1), MAX_UNANSWERED_FRACTION * total_count)
    return unanswered_count <= limit


def find_failures(report: AttackReport) -> Iterator[InputFailure]:
    """Yield each perturbed input of `report` that has no answer.

    The overstability test's empty question is the same input in every report.
    """
    question = report.explanation.question
    for result in report.results:
        for index, trial in enumerate((*result.trials, *result.controls)):
            if trial.refusal:
                yield (question, result.name, index), trial.refusal_type
    for trial in report.curve:
        if trial.refusal:
            yield trial.question, trial.refusal_type
    if report.HasField("deletion_failure"):
        yield (question,), report.deletion_failure.type
