"""Turns attacks into training examples: perturbed inputs with their correct answers."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from askwhy.v1.attack_pb2 import EXPECTATION_CHANGE, EXPECTATION_STAY, AttackPlan
from askwhy.v1.attribution_pb2 import Explanation
from askwhy.v1.types_pb2 import Context
from askwhy_server.attack.behavior import get_expected_answers
from askwhy_server.attack.distractor.generator import generate_distractors
from askwhy_server.attack.fact_edits import replace_word
from askwhy_server.attack.perturbations import ATTACKS
from askwhy_server.attack.perturbations.addsent import ADDSENT, append_sentence
from askwhy_server.attack.perturbations.base import Attack, AttackInput, Perturbation
from askwhy_server.attack.vocabulary import fold_case, split_words
from askwhy_server.context.kinds import parse_context
from askwhy_server.datasets import Example
from askwhy_server.text.english.tokens import WH_WORDS
from askwhy_server.text.segmentation import find_sentence_spans

CLEAN = "clean"
_DONOR_COUNT = 8
_MAX_DONOR_WORDS = 5


@dataclass(frozen=True)
class TrainingExample:
    id: str
    attack: str
    """The attack's name, or `CLEAN`."""
    question: str
    context: Context
    answer: str | None
    """None if the model should abstain."""
    answer_start: int | None
    """The offset of `answer` in the context's text, or None if it does not occur there."""


class _AnswerClass(NamedTuple):
    wh_word: str
    ends_in_name: bool
    has_digit: bool


class Augmenter:
    """Perturbs `examples`, which have gold answers and text contexts, without calling a model.

    A guided attack among `attack_names` is replaced by its unguided variant. Sensitivity tests are
    omitted, because their inputs have no correct answer.
    """

    def __init__(
        self, examples: Sequence[Example], attack_names: Sequence[str], plan: AttackPlan, seed: int
    ) -> None:
        attacks = (ATTACKS[name] for name in attack_names)
        names = (ADDSENT.name if a.needs_variants else a.unguided_name or a.name for a in attacks)
        self._attacks = [
            ATTACKS[name]
            for name in dict.fromkeys(names)
            if ATTACKS[name].expectation != EXPECTATION_CHANGE
        ]
        self._examples, self._plan, self._seed = examples, plan, seed
        self._donors: defaultdict[_AnswerClass, list[str]] = defaultdict(list)
        for example in examples:
            if example.answers and len(example.answers[0].split()) <= _MAX_DONOR_WORDS:
                self._donors[_classify_answer(example)].append(example.answers[0])

    def generate_examples(self) -> Iterator[TrainingExample]:
        """Yield each example unchanged, and then once under each attack that applies to it."""
        for example in self._examples:
            answers = list(example.answers or ())[:1]
            explanation = Explanation(question=example.question, answer="".join(answers))
            inputs = AttackInput(
                explanation, example.load_context(), answers, self._plan, seed=self._seed
            )
            anchor = _find_anchor(example, inputs)
            yield _build_example(example, inputs, anchor, CLEAN, Perturbation("", example.question))
            for attack in self._attacks:
                if attack.supports_language(inputs):
                    for name, perturbation in self._perturb(example, inputs, attack):
                        yield _build_example(example, inputs, anchor, name, perturbation, attack)

    def _perturb(
        self, example: Example, inputs: AttackInput, attack: Attack
    ) -> Iterator[tuple[str, Perturbation]]:
        rng = inputs.create_rng("training")
        if attack is ADDSENT:
            # A model that sees distractors in one position learns only to skip that position.
            if sentence := self._generate_distractor(example, inputs, rng):
                yield "addsent-appended", append_sentence(inputs, sentence)
            if sentence := self._generate_distractor(example, inputs, rng):
                yield "addsent-prepended", _prepend_sentence(inputs, sentence)
            return
        trials = [
            trial
            for trial, _ in attack.perturb(inputs)
            # Nothing in the input shows which of two contradicting documents is right.
            if not (trial.replaced_text and attack.expectation == EXPECTATION_STAY)
        ]
        if trials:
            yield attack.name, rng.choice(trials)

    def _generate_distractor(
        self, example: Example, inputs: AttackInput, rng: random.Random
    ) -> str:
        """Fake answers come from other questions: a model would memorize the built-in ones."""
        if not (inputs.final_text and inputs.answers):
            return ""
        pool = self._donors[_classify_answer(example)]
        donors = rng.sample(pool, min(len(pool), _DONOR_COUNT))
        text = parse_context(inputs.context).decode()
        distractors = generate_distractors(inputs.question, text, inputs.answers, rng, donors)
        return rng.choice(distractors).sentence if distractors else ""


def _classify_answer(example: Example) -> _AnswerClass:
    answer = "".join((example.answers or ())[:1])
    words = (fold_case(word.text) for word in split_words(example.question))
    return _AnswerClass(
        wh_word=next((word for word in words if word in WH_WORDS), ""),
        ends_in_name=answer.rpartition(" ")[2][:1].isupper(),
        has_digit=any(map(str.isdecimal, answer)),
    )


def _prepend_sentence(inputs: AttackInput, sentence: str) -> Perturbation:
    context = Context()
    context.CopyFrom(inputs.context)
    if documents := context.documents.items:
        documents[0].text = f"{sentence} {documents[0].text}"
    else:
        context.passage = f"{sentence} {context.passage}"
    return Perturbation(sentence, inputs.question, context)


def _find_anchor(example: Example, inputs: AttackInput) -> str:
    """Return the answer's sentence up to the answer's end, which identifies that occurrence."""
    if not inputs.answers or (evidence := inputs.evidence) is None:
        return ""
    answer, passage, start = inputs.answers[0], example.passage, example.answer_start
    if passage and start is not None and start >= 0 and passage.startswith(answer, start):
        starts = (first for first, _ in find_sentence_spans(passage) if first <= start)
        return passage[max(starts, default=0) : start + len(answer)]
    sentence = evidence.sentences[evidence.best_index].text
    return "".join(sentence.partition(answer)[:2]) if answer in sentence else answer


def _build_example(
    example: Example,
    inputs: AttackInput,
    anchor: str,
    name: str,
    perturbation: Perturbation,
    attack: Attack | None = None,
) -> TrainingExample:
    context, old, new = (
        perturbation.context or inputs.context,
        perturbation.replaced_text,
        perturbation.planted_text,
    )
    expectation = attack.expectation if attack else EXPECTATION_STAY
    answer = next(iter(get_expected_answers(expectation, inputs.answers, old, new)), None)
    start = None
    if answer is not None:
        text = parse_context(context).decode()
        anchor = replace_word(anchor, old, new) if old else anchor
        anchor = anchor if anchor.endswith(answer) and anchor in text else answer
        is_stated = inputs.evidence is not None and inputs.evidence.is_stated and anchor in text
        start = text.index(anchor) + len(anchor) - len(answer) if is_stated else None
    return TrainingExample(
        f"{example.id}/{name}", name, perturbation.question, context, answer, start
    )
