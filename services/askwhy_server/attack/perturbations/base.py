"""The attack interface. An attack generates perturbed inputs and never calls a model."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property

from askwhy.v1.attack_pb2 import EXPECTATION_STAY, AttackPlan, Expectation
from askwhy.v1.attribution_pb2 import Explanation
from askwhy.v1.types_pb2 import CONTEXT_KIND_DOCUMENTS, CONTEXT_KIND_PASSAGE, Context
from askwhy_server.attack.behavior import is_abstention
from askwhy_server.attack.evidence import Evidence, locate_evidence
from askwhy_server.context.base import Kind
from askwhy_server.context.kinds import parse_context
from askwhy_server.datasets import METRICS
from askwhy_server.text.language import is_english

TEXT_KINDS = (CONTEXT_KIND_PASSAGE, CONTEXT_KIND_DOCUMENTS)


class Guidance(Enum):
    """The part of an explanation that an attack reads. Each value is its name in messages."""

    WORDS = "word attribution"
    SOURCES = "source attribution"


@dataclass(frozen=True)
class AttackInput:
    """The question to perturb, with its explanation, context and reference answers."""

    explanation: Explanation
    context: Context
    answers: Sequence[str]
    """The gold answers, or else the model's prediction."""
    plan: AttackPlan
    variants: Sequence[str] = ()
    """Published adversarial versions of `final_text`."""
    seed: int = 0

    @property
    def question(self) -> str:
        return self.explanation.question

    @property
    def final_text(self) -> str:
        """The passage, or the last document's text. Empty for any other context."""
        documents = self.context.documents.items
        return documents[-1].text if documents else self.context.passage

    @cached_property
    def evidence(self) -> Evidence | None:
        """The evidence of `answers` in a passage or in documents. None without any sentence."""
        return locate_evidence(self.question, self.context, self.answers)

    @cached_property
    def is_answerable(self) -> bool:
        """Whether one of `answers` is not an abstention."""
        return not all(is_abstention(answer, METRICS["contains"]) for answer in self.answers)

    def replace_content(self, content: Context) -> Context:
        """Return `content` with the system message and the history of `context`."""
        return parse_context(self.context).replace_content(content)

    def replace_final_text(self, text: str) -> Context:
        """Return a copy of `context` whose `final_text` is `text`."""
        if not self.context.documents.items:
            return self.replace_content(Context(passage=text))
        context = self.replace_content(Context(documents=self.context.documents))
        context.documents.items[-1].text = text
        return context

    def create_rng(self, salt: str = "") -> random.Random:
        """Return a new generator seeded by `seed` and `question`, so attacks are independent."""
        return random.Random(f"{self.seed}{salt} {self.question}")


@dataclass(frozen=True)
class Perturbation:
    label: str
    """The change as reports show it (`Trial.edit`): a phrase, a sentence or "rows shuffled"."""
    question: str
    context: Context | None = None
    """The perturbed context. The default, None, keeps the original context."""
    is_decisive: bool = True
    """False for an intermediate step, at which an unchanged answer is not an error."""
    planted_text: str = ""
    replaced_text: str = ""
    evidence_position: str = ""
    """These three are the `Trial` fields of the same names."""


Pair = tuple[Perturbation, Perturbation]
"""A perturbation and its control. Pairing gives both the same number of model queries."""


@dataclass(frozen=True)
class Attack:
    name: str
    action: str
    """A description of the perturbation as a gerund phrase: "Dropping stop words"."""
    control: str
    """A description of the control in the same form, in lowercase."""
    perturb: Callable[[AttackInput], list[Pair]]
    """Generates the perturbations. An empty list skips the question."""
    expectation: Expectation.ValueType = EXPECTATION_STAY
    """What a robust model does on the trials. attack.proto defines each value."""
    kinds: tuple[Kind, ...] = ()
    """The kinds of context that the attack supports. Default: all."""
    is_cumulative: bool = False
    """Each perturbation extends the previous one, and counts only until the answer changes."""
    has_fixed_labels: bool = False
    """All questions get the same perturbations, so an audit reports a score for each label."""
    needs_variants: bool = False
    """The attack requires `AttackInput.variants`."""
    needs_english: bool = True
    """The attack inserts English text, or applies English grammar or word lists."""
    guidance: Guidance | None = None
    """The attribution that the attack requires. The default, None, needs only answers."""
    unguided_name: str = ""
    """The attack that makes the same kind of perturbation without `guidance`, if there is one."""
    is_retrieval_attack: bool = False
    """An audit's default with documents, and only then. Its trials are in random order."""
    needs_correct_answer: bool = False
    """It has no figure for a wrong answer, so `AttackPlan.skip_wrong_answers` applies."""
    remedy: str = ""
    """What the model's owner can do about a weakness, in full sentences."""

    def supports_language(self, example: AttackInput) -> bool:
        """Check the question's language, and the context's too for an attack on its text."""
        texts = example.question, example.final_text if self.kinds else ""
        return not self.needs_english or all(map(is_english, texts))

    def get_skip_reason(self, example: AttackInput) -> str:
        """Return why `example.explanation` cannot guide this attack, or "" if it can."""
        has_guidance = {
            Guidance.WORDS: bool(example.explanation.words),
            Guidance.SOURCES: bool(example.explanation.sources) or not example.final_text,
        }
        if self.guidance is None or has_guidance[self.guidance]:
            return ""
        alternative = f"; {self.unguided_name} runs without it" if self.unguided_name else ""
        return f"it needs {self.guidance.value}, which this model does not give{alternative}"
