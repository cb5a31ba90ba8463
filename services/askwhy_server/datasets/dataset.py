"""The records that every reader returns, and the aggregate score of a set of examples."""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from msgspec import Struct
from msgspec.structs import asdict

from askwhy.errors import InvalidInput
from askwhy.requests import make_context
from askwhy.v1 import types_pb2
from askwhy_server.datasets.metrics import METRICS, FreeTextMetric, Metric


class Document(Struct, frozen=True):
    """One retrieved document. `id` and `title` are empty if the file has none."""

    text: str
    id: str = ""
    title: str = ""


class ChatMessage(Struct, frozen=True):
    """One turn before the question. `role` is "user" or "assistant"."""

    role: str
    content: str


class Evidence(Struct, frozen=True):
    """A supporting sentence: `documents[document_index].text[start:end]`."""

    document_index: int
    start: int
    end: int


@dataclass(frozen=True, slots=True)
class Example:
    """One question about exactly one of a passage, documents, a table and an image."""

    id: str
    question: str
    answers: tuple[str, ...] | None = None
    """The gold answers. None if they are unknown, and empty if the question is unanswerable."""
    passage: str | None = None
    table: Path | None = None
    image: Path | None = None
    variant_of: str | None = None
    """The original example's id, if this is a published AddSent variant."""
    answer_start: int | None = None
    """The character offset of `answers[0]` in `passage`. Only training validates it."""
    documents: tuple[Document, ...] | None = None
    """Empty asks the question without any context."""
    system: str | None = None
    history: tuple[ChatMessage, ...] = ()
    logged_answer: str | None = None
    """The answer that the user's system gave, if the file records one. It is never gold."""
    evidence: tuple[Evidence, ...] = ()
    """The parts of `documents` that the data set marks as supporting the gold answer."""

    @property
    def kind(self) -> types_pb2.ContextKind.ValueType:
        if self.passage is not None:
            return types_pb2.CONTEXT_KIND_PASSAGE
        if self.documents is not None:
            return types_pb2.CONTEXT_KIND_DOCUMENTS
        return types_pb2.CONTEXT_KIND_TABLE if self.table else types_pb2.CONTEXT_KIND_IMAGE

    def bind_metric(self, metric: Metric) -> Metric:
        """Return `metric` for the answers to this question. Only free text needs the context."""
        if isinstance(metric, FreeTextMetric):
            return metric.bind_question(self.question, self.load_context())
        return metric

    def load_context(self) -> types_pb2.Context:
        """Build the `Context` message, reading the table or image file on each call."""
        return make_context(
            passage=self.passage,
            documents=None if self.documents is None else list(map(asdict, self.documents)),
            table=self.table,
            image=self.image,
            system=self.system,
            history=list(map(asdict, self.history)),
        )


@dataclass(frozen=True)
class Dataset:
    """The valid examples of one data file, in file order, and the metric that scores them."""

    examples: Sequence[Example]
    problems: list[str]
    """One error for each skipped row: "line 7: CAUSE", or "question 7: CAUSE" in a JSON array."""
    metric: Metric
    digest: str
    """SHA-256 of the decompressed data file, and of its annotations file if it has one."""
    accepts_free_text: bool = False
    """Whether `metric` is only the default for short answers: the file does not prescribe it."""

    def select_metric(self, is_generative: bool) -> Metric:
        """Return the default metric for a model, by whether it generates its answers."""
        return METRICS["contains"] if is_generative and self.accepts_free_text else self.metric

    def override_metric(self, metric: Metric | None) -> "Dataset":
        """Return this data set with `metric` for every model. None keeps the defaults."""
        return replace(self, metric=metric, accepts_free_text=False) if metric else self

    def sample(self, limit: int | None, seed: int) -> list[Example]:
        """Return `limit` random examples, or all in file order if `limit` is None or no smaller."""
        if limit is None or limit >= len(self.examples):
            return list(self.examples)
        if limit < 0:
            raise InvalidInput(f"limit is {limit}; it cannot be negative")
        return random.Random(seed).sample(list(self.examples), limit)


def summarise(examples: Sequence[Example], scores: Sequence[float]) -> float:
    """Return the mean of `scores` (one in [0, 1] for each of `examples`), scaled to [0, 100].

    A question with AddSent variants among `examples` counts once, with their minimum score.
    """
    if not examples:
        raise InvalidInput("examples is empty; scoring needs at least one question with answers")
    original_ids = {example.variant_of for example in examples}
    group_scores = defaultdict[str | int, list[float]](list)
    for index, (example, score) in enumerate(zip(examples, scores, strict=True)):
        if example.variant_of is not None or example.id not in original_ids:
            group_scores[index if example.variant_of is None else example.variant_of].append(score)
    return 100 * fmean(map(min, group_scores.values()))
