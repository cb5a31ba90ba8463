"""Paper A's content-free phrases and their control phrases (sections 4.4 and 5.5)."""

from collections.abc import Sequence
from itertools import cycle

from askwhy.v1.attack_pb2 import Phrase
from askwhy_server.attack.perturbations.base import Attack, Pair, Perturbation

_PREFIX_OR_SUFFIX = (
    "in not a lot of words",
    "in not many words",
    "if its all the same",
    "one way or another",
)
PREFIXES = [Phrase(text=text) for text in (*_PREFIX_OR_SUFFIX, "what is the answer to")]
SUFFIXES = [Phrase(text=text, suffix=True) for text in _PREFIX_OR_SUFFIX]
# The first five control phrases come from the paper.
CONTROL_PHRASES = (
    "tell me",
    "answer this",
    "answer this for me",
    "please answer",
    "do you know",
    "please tell me",
    "let me know",
    "kindly answer this",
)


def format_phrase_label(phrase: Phrase) -> str:
    """Return `phrase.text` with an ellipsis at the position of the question."""
    return f"… {phrase.text}" if phrase.suffix else f"{phrase.text} …"


def attach_phrases(question: str, phrases: Sequence[Phrase]) -> list[Pair]:
    """Attach each of `phrases` to `question`, paired with a control phrase at the same position."""

    def attach_phrase(phrase: Phrase) -> Perturbation:
        parts = (question, phrase.text) if phrase.suffix else (phrase.text, question)
        return Perturbation(format_phrase_label(phrase), " ".join(part.strip() for part in parts))

    return [
        (attach_phrase(phrase), attach_phrase(Phrase(text=control, suffix=phrase.suffix)))
        for phrase, control in zip(phrases, cycle(CONTROL_PHRASES))
    ]


PREFIX = Attack(
    "prefix",
    "Putting a stock phrase before the question",
    "putting a plain request there",
    lambda example: attach_phrases(example.question, PREFIXES),
    has_fixed_labels=True,
)
SUFFIX = Attack(
    "suffix",
    "Putting a stock phrase after the question",
    "putting a plain request there",
    lambda example: attach_phrases(example.question, SUFFIXES),
    has_fixed_labels=True,
)
