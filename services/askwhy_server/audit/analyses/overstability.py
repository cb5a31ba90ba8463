"""The overstability curve: the score against the size of the vocabulary that questions may use."""

from msgspec import Struct

from askwhy.v1.attack_pb2 import AttackPlan
from askwhy_server.attack.vocabulary import is_content_word, split_words
from askwhy_server.audit.analyses.base import Analysis, SummaryFields
from askwhy_server.audit.coverage import has_enough_answers
from askwhy_server.audit.run_directory import Record
from askwhy_server.audit.statistics import Mean

_MAX_REPORTED_WORDS = 100


class CurvePoint(Struct, frozen=True):
    words: int
    """The vocabulary size."""
    score: float
    relative: float | None
    """`score` as a percentage of the original score, or None if that is 0 or answers are few."""
    content_kept: float
    """The mean percentage of a question's content words that are in the vocabulary."""

    @property
    def is_overstable(self) -> bool:
        """Whether at most 33% of the content words retain at least 75% of the score."""
        return (self.relative or 0) >= 75 and self.content_kept <= 33


class OverstabilityMetrics(Struct, frozen=True):
    original: float
    ranking: list[str]
    curve: list[CurvePoint]
    overstable_at: int | None
    """The smallest vocabulary size at which the model is overstable, or None."""
    has_verdict: bool = True
    """False if the model answered too few of the shortened questions that are not empty."""

    def find_point(self, max_vocabulary_size: int) -> CurvePoint:
        """Return the point with the largest vocabulary of at most `max_vocabulary_size` words."""
        return [point for point in self.curve if point.words <= max_vocabulary_size][-1]


class OverstabilityAnalysis(Analysis):
    def __init__(self, plan: AttackPlan) -> None:
        self._ranking, self._original_score = plan.ranking[:_MAX_REPORTED_WORDS], Mean()
        self._points = [(size, Mean(), Mean(), Mean()) for size in plan.vocabulary_sizes]
        self._failures = Mean()

    def update(self, record: Record) -> None:
        self._original_score.add(record.report.original)
        word_count = _count_content_words(record.report.explanation.question)
        curve = record.report.curve
        self._failures.add(any(trial.refusal and trial.question for trial in curve))
        for (_, original, score, content_kept), trial in zip(self._points, curve, strict=True):
            content_kept.add(_count_content_words(trial.question) / word_count if word_count else 1)
            if not trial.refusal:
                original.add(record.report.original)
                score.add(trial.score)

    def compute(self) -> SummaryFields:
        count, curve = self._original_score.count, []
        for size, original, score, content_kept in self._points:
            is_measured = original.points and has_enough_answers(count - score.count, count)
            relative_score = 100 * score.points / original.points if is_measured else None
            curve.append(CurvePoint(size, score.points, relative_score, content_kept.points))
        metrics = OverstabilityMetrics(
            self._original_score.points,
            self._ranking,
            curve,
            overstable_at=next((point.words for point in curve if point.is_overstable), None),
            has_verdict=has_enough_answers(round(self._failures.total), count),
        )
        return {"overstability": metrics if curve else None}


def _count_content_words(question: str) -> int:
    return sum(is_content_word(word.text) for word in split_words(question))
