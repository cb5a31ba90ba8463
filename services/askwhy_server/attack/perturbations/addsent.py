"""The AddSent attack, which appends a distractor sentence to the passage (paper A, section 6)."""

from collections.abc import Sequence

from askwhy.v1.attribution_pb2 import Word
from askwhy_server.attack.distractor.controls import generate_control_sentence
from askwhy_server.attack.distractor.generator import generate_distractors, select_distractor
from askwhy_server.attack.perturbations.base import (
    TEXT_KINDS,
    Attack,
    AttackInput,
    Guidance,
    Pair,
    Perturbation,
)
from askwhy_server.context.documents import DocumentsContext

CONTROL_DESCRIPTION = "adding an unrelated sentence"


def append_sentence(example: AttackInput, sentence: str) -> Perturbation:
    """Return the perturbation that appends `sentence` to `example.final_text`."""
    context = example.replace_final_text(f"{example.final_text.rstrip()} {sentence}")
    return Perturbation(sentence, example.question, context)


def _append_distractor(example: AttackInput, scored_words: Sequence[Word] = ()) -> list[Pair]:
    question, context = example.question, example.context
    text = context.passage or DocumentsContext(context).format_text()
    distractors = generate_distractors(question, text, example.answers, example.create_rng())
    if not (text and distractors):
        return []
    sentence = select_distractor(distractors, scored_words, example.create_rng()).sentence
    control = generate_control_sentence(question, sentence, example.create_rng())
    return [(append_sentence(example, sentence), append_sentence(example, control))]


ADDSENT = Attack(
    "addsent",
    "Adding a distracting sentence to the passage",
    CONTROL_DESCRIPTION,
    _append_distractor,
    kinds=TEXT_KINDS,
)
ADDSENT_GUIDED = Attack(
    "addsent-guided",
    "Adding a distracting sentence that differs only in a word that the model ignores",
    CONTROL_DESCRIPTION,
    lambda example: _append_distractor(example, example.explanation.words),
    kinds=TEXT_KINDS,
    guidance=Guidance.WORDS,
    unguided_name=ADDSENT.name,
)
