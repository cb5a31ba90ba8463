"""Samples an audit's questions, and divides them into a selection and an evaluation split."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from statistics import mode

from msgspec import Struct

from askwhy.errors import InvalidInput
from askwhy_server.attack.scoring import STABILITY
from askwhy_server.context.base import Kind
from askwhy_server.context.kinds import compute_digest, get_kind_plural
from askwhy_server.datasets import Dataset, Example, Metric

_DEFAULT_SELECTION_FRACTION = 0.3
_MAX_DEFAULT_SELECTION_SIZE = 1_000


class AuditQuestion(Struct, frozen=True):
    example: Example
    key: str
    """A hash of the question, the context's content and the gold answers. Ids are not stable."""
    variants: Sequence[str]
    """The adversarial passages that a published AddSent file has for this question."""


class QuestionSplits(Struct, frozen=True):
    selection_split: list[AuditQuestion]
    """The questions on which words and phrases are chosen."""
    evaluation_split: list[AuditQuestion]
    """The evaluation split: the questions on which attacks are scored."""
    kind: Kind
    metric: Metric
    is_labeled: bool
    """Whether the questions have gold answers. If not, the audit measures stability."""
    problems: list[str]
    """One message for each row that was skipped."""
    generative_metric: Metric
    """What replaces `metric` if the model generates its answers."""

    @property
    def questions(self) -> list[AuditQuestion]:
        return [*self.selection_split, *self.evaluation_split]

    @property
    def metric_name(self) -> str:
        return self.metric.name if self.is_labeled else STABILITY

    def compute_digest(self) -> str:
        """Hash all question keys. Unlike the data file's hash, it covers images and tables."""
        return _hash_json([question.key for question in self.questions])


def select_questions(
    dataset: Dataset, limit: int | None, seed: int, selection_size: int | None
) -> QuestionSplits:
    """Sample `limit` questions (None: all) with `seed`, and split them.

    `selection_size` questions form the selection split (None: 30%, at most 1,000). Rows with a
    minority context kind, and unlabeled rows of a mostly labeled sample, are skipped.
    """
    problems = list(map(str, dataset.problems))
    example_ids = {example.id for example in dataset.examples}
    originals, variants = [], defaultdict(list)
    for example in dataset.examples:
        if example.variant_of in example_ids and example.passage:
            variants[example.variant_of].append(example.passage)
        else:
            originals.append(example)
    sample = replace(dataset, examples=originals).sample(limit, seed)
    kind = mode(example.kind for example in sample)
    is_labeled = 2 * sum(example.answers is not None for example in sample) >= len(sample)

    questions = []
    for example in sample:
        try:
            if example.kind != kind:
                raise InvalidInput(
                    "an audit takes one kind of context, and most rows have "
                    f"{get_kind_plural(kind)}; put this row in another file"
                )
            if is_labeled and example.answers is None:
                raise InvalidInput("no gold answer, though most rows have one")
            example = example if is_labeled else replace(example, answers=None)
            key = _hash_json(
                [example.question, compute_digest(example.load_context()), example.answers]
            )
            questions.append(AuditQuestion(example, key, variants.get(example.id, ())))
        except InvalidInput as error:
            problems.append(f"question {example.id}: {error}")
    if not (count := len(questions)):
        raise InvalidInput(f"no question is usable; {problems[-1]}")

    if selection_size is None:
        selection_size = min(int(_DEFAULT_SELECTION_FRACTION * count), _MAX_DEFAULT_SELECTION_SIZE)
    elif selection_size >= count:
        raise InvalidInput(f"--search {selection_size} leaves none of {count} questions to score")
    questions.sort(key=lambda question: _hash_json([seed, question.key]))
    # Keep duplicate rows in one split.
    while selection_size and questions[selection_size - 1].key == questions[selection_size].key:
        selection_size -= 1
    # Group questions by context, so that they hit the server's context cache.
    splits = questions[:selection_size], sorted(questions[selection_size:], key=_get_context_name)
    generative_metric = dataset.select_metric(is_generative=True)
    return QuestionSplits(*splits, kind, dataset.metric, is_labeled, problems, generative_metric)


def _get_context_name(question: AuditQuestion) -> str:
    path = question.example.table or question.example.image
    return path.name if path else join_context_text(question.example)


def identify_context(example: Example) -> Hashable:
    """Return a value that is equal for examples that share a context, in any document order."""
    if example.documents:
        return frozenset(document.text for document in example.documents)
    return example.passage or example.table or example.image


def join_context_text(example: Example) -> str:
    """Return the passage or the documents of `example`. Empty for a table or an image."""
    return example.passage or "\n\n".join(document.text for document in example.documents or ())


def _hash_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]
