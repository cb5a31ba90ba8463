"""Generates questions for a sequence of scenes, with balanced templates and answers."""

import random
from collections import Counter, defaultdict, deque
from collections.abc import Container, Hashable
from contextlib import suppress
from typing import NamedTuple

from askwhy_server.datasets.clevr import ProgramNode
from askwhy_server.reference_models.dmn.scenes import templates
from askwhy_server.reference_models.dmn.scenes.descriptions import (
    DescriptionSampler,
    SampleRejected,
)
from askwhy_server.reference_models.dmn.scenes.grammar import Grammar
from askwhy_server.reference_models.dmn.scenes.programs import compile_program
from askwhy_server.reference_models.dmn.scenes.scene_graph import ATTRIBUTES, Scene
from askwhy_server.reference_models.dmn.scenes.templates import TEMPLATES, LogicalForm, Template

_MAX_ATTEMPTS = 10


class Question(NamedTuple):
    """The fields are CLEVR's JSON keys."""

    question_family_index: int
    """An index into TEMPLATES."""
    question: str
    answer: str
    program: list[ProgramNode]


class QuestionGenerator:
    def __init__(self, seed: int, split: str, zero_hop_weight: int = 1) -> None:
        """`zero_hop_weight` (default 1) multiplies the frequency of templates without relations."""
        zero_hop_indices = [
            index
            for index, template in enumerate(TEMPLATES)
            if template.hops == (0,) and not template.shared_attribute
        ]
        self._template_indices = [*range(len(TEMPLATES)), *zero_hop_indices * (zero_hop_weight - 1)]
        self._rng = random.Random(f"questions {seed} {split}")
        self._grammar = Grammar(self._rng)
        self._queue: deque[int] = deque()
        self._answer_counts: defaultdict[Hashable, Counter[str]] = defaultdict(Counter)

    def generate_questions(self, scene: Scene, count: int) -> list[Question]:
        """Return `count` distinct questions, or fewer if `scene` does not admit that many."""
        sampler, indices = DescriptionSampler(scene, self._rng), self._template_indices
        questions: dict[LogicalForm, Question] = {}
        deferred: list[int] = []
        while len(questions) < count and len(deferred) < count + 2 * len(indices):
            if not self._queue:
                self._queue.extend(self._rng.sample(indices, len(indices)))
            index = self._queue.popleft()
            if form := self._sample_form(TEMPLATES[index], sampler, questions):
                text = self._grammar.format_question(form)
                questions[form] = Question(index, text, form.answer, compile_program(form))
            else:
                deferred.append(index)
        # Retry rejected templates on the next scene, or constrained ones would be underrepresented.
        self._queue.extendleft(deferred[: len(TEMPLATES)])
        return list(questions.values())

    def _sample_form(
        self, template: Template, sampler: DescriptionSampler, existing: Container[LogicalForm]
    ) -> LogicalForm | None:
        for _ in range(_MAX_ATTEMPTS):
            with suppress(SampleRejected):
                form = templates.instantiate_template(template, sampler)
                counts = self._answer_counts[template, form.stratum]
                if counts[form.answer] <= _compute_quota(template, counts) and form not in existing:
                    counts[form.answer] += 1
                    return form
        return None


def _compute_quota(template: Template, answer_counts: Counter[str]) -> float:
    """Return the highest frequency at which an answer is still accepted for `template`.

    It is 5% plus 2 above the frequency of the least frequent answer. High counts are rare, so a
    counting template uses the third most frequent answer, and an intersection the second.
    """
    if template.operation in ("count", "union"):
        rank = 2 if len(template.hops) > 1 and template.operation == "count" else 3
    else:
        rank = len(ATTRIBUTES[template.attribute]) if template.operation == "query" else 2
    counts = sorted(answer_counts.values(), reverse=True)
    return 1.05 * (counts[rank - 1] if len(counts) >= rank else 0) + 2
