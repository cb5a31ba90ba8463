"""Input reduction: deletes question words in order of increasing attribution.

The attack succeeds if the answer is unchanged after most content words are deleted.
"""

from collections.abc import Iterator, Sequence
from itertools import compress

from askwhy.v1.attack_pb2 import EXPECTATION_CHANGE
from askwhy.v1.attribution_pb2 import Word
from askwhy_server.attack.perturbations.base import (
    Attack,
    AttackInput,
    Guidance,
    Pair,
    Perturbation,
)
from askwhy_server.attack.vocabulary import is_content_word, is_word
from askwhy_server.attribution.feature_groups import delete_words
from askwhy_server.text.language import is_english

_MAX_STEPS = 8  # Bounds the query count: a longer question loses several words per step.


def _generate_steps(question: str, words: Sequence[Word]) -> Iterator[Perturbation]:
    """Yield `question` without a growing prefix of `words`, down to its last word."""
    has_word_list = is_english(question)
    is_content = [not has_word_list or is_content_word(word.text) for word in words]
    if not (content_count := sum(is_content)):
        return
    step_count = min(len(words) - 1, _MAX_STEPS)
    for step in range(1, step_count + 1):
        count = (len(words) - 1) * step // step_count
        text = delete_words(question, words[:count])
        # In another language, any number of the deleted words may be function words.
        is_decisive = 2 * sum(is_content[:count]) > content_count
        is_decisive &= has_word_list or step == step_count
        yield Perturbation(text, text, is_decisive=is_decisive)
    if content_count <= 2:  # The last word may be half of the content, or all of it.
        text = delete_words(question, list(compress(words, is_content))).strip() or "?"
        yield Perturbation(text, text)


def _reduce_question(example: AttackInput) -> list[Pair]:
    words = [word for word in example.explanation.words if is_word(word.text)]
    steps = _generate_steps(example.question, sorted(words, key=lambda word: word.score))
    controls = _generate_steps(example.question, example.create_rng().sample(words, len(words)))
    return list(zip(steps, controls, strict=True))


REDUCTION = Attack(
    "reduction",
    "Dropping most of the content words (the least attributed first)",
    "dropping them in random order",
    _reduce_question,
    EXPECTATION_CHANGE,
    is_cumulative=True,
    needs_english=False,
    guidance=Guidance.WORDS,
)
