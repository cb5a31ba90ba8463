"""The interface of every metric."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from askwhy.v1.types_pb2 import Context
from askwhy_server.context.base import TextContext
from askwhy_server.context.kinds import parse_context


@dataclass(frozen=True)
class Metric:
    """A scoring function, and the answer normalization that it applies."""

    name: str
    score: Callable[[str, Sequence[str]], float]
    """Maps (answer, gold_answers) to [0, 1]. Empty `gold_answers` means unanswerable."""
    normalize: Callable[[str], Hashable]
    variant: str = ""
    """The `identifier` of a metric that shares its `name` with others, as all judges do."""

    @property
    def identifier(self) -> str:
        """Scores are comparable only between metrics with equal identifiers."""
        return self.variant or self.name

    def are_equivalent(self, first_answer: str, second_answer: str) -> bool:
        """Return whether the two answers are equal after normalization."""
        return self.normalize(first_answer) == self.normalize(second_answer)

    def bind_question(self, question: str, context: Context) -> "Metric":
        """Return this metric for the answers to `question`. Short-answer metrics ignore it."""
        return self


class FreeTextScorer(Protocol):
    def __call__(
        self, answer: str, gold_answers: Sequence[str], question: str = "", context: str = ""
    ) -> float: ...


@dataclass(frozen=True)
class FreeTextMetric(Metric):
    """A metric that also reads the question and the context's text, which is empty for an image."""

    score: FreeTextScorer

    def bind_question(self, question: str, context: Context) -> Metric:
        parsed = parse_context(context)
        text = parsed.format_text() if isinstance(parsed, TextContext) else ""
        return replace(self, score=partial(self.score, question=question, context=text))
