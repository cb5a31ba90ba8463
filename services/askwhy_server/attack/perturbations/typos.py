"""Misspells the question words that matter most. The control misspells those that matter least."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import regex

from askwhy.v1.attribution_pb2 import Word
from askwhy_server.attack.perturbations.base import (
    Attack,
    AttackInput,
    Guidance,
    Pair,
    Perturbation,
)
from askwhy_server.attack.vocabulary import fold_case, split_words
from askwhy_server.datasets.metrics.squad import has_unspaced_script
from askwhy_server.text.english.lexicon import get_lemmas, get_lexicon_tag

_TRIAL_COUNT, _WORD_COUNT = 3, 2
# A shorter word is unrecognizable after a slip. Caseless scripts have denser characters.
_MIN_CASED_LENGTH, _MIN_CASELESS_LENGTH = 4, 2
_MIN_DELETION_LENGTH = 7
_KEYBOARD_ROWS = ("qwertyuiop", "asdfghjkl", "zxcvbnm")
_ADJACENT_KEYS = {
    key: row[max(0, index - 1) : index] + row[index + 1 : index + 2]
    for row in _KEYBOARD_ROWS
    for index, key in enumerate(row)
}
_GRAPHEME = regex.compile(r"\X")
_INNER_PUNCTUATION = regex.compile(r"(?<=\p{L})['’.-](?=\p{L})")
_FINAL_PUNCTUATION = regex.compile(r"(?<=\w|[\"”’')])[?？؟]+\s*$")


def _can_misspell(word: str) -> bool:
    """Numbers and acronyms cannot be: any slip gives another number or acronym."""
    if any(map(str.isnumeric, word)) or word.isupper():
        return False
    min_length = _MIN_CASELESS_LENGTH if word.upper() == word.lower() else _MIN_CASED_LENGTH
    return has_unspaced_script(word) or len(_GRAPHEME.findall(word)) >= min_length


def _generate_slips(word: str) -> Iterator[str]:
    """Yield `word` with one letter doubled, swapped, dropped or mistyped, other than the first."""
    letters = _GRAPHEME.findall(word)
    for index in range(min(1, len(letters) - 1), len(letters)):
        before, letter, after = "".join(letters[:index]), letters[index], letters[index + 1 :]
        replacements = [letter * 2]
        if len(letters) > _MIN_CASED_LENGTH:
            replacements += _ADJACENT_KEYS.get(letter, "")
        if len(letters) >= _MIN_DELETION_LENGTH:
            replacements.append("")
        yield from (before + text + "".join(after) for text in replacements)
        if after and len(letters) >= _MIN_CASED_LENGTH:
            yield before + after[0] + letter + "".join(after[1:])


def _misspell_word(word: str, rng: random.Random) -> str:
    """Return `word` in lowercase, without punctuation, and with a slip that is no English word."""
    text = _INNER_PUNCTUATION.sub("", word.lower())
    slips = list(_generate_slips(text))
    rng.shuffle(slips)
    nonwords = (
        slip
        for slip in slips
        if slip != text
        and not (get_lexicon_tag(slip) or get_lexicon_tag(slip.title()) or get_lemmas(slip))
    )
    return next(nonwords, text)


def _misspell_words(question: str, words: Sequence[Word], rng: random.Random) -> Perturbation:
    for word in sorted(words, key=lambda word: -word.start):
        question = question[: word.start] + _misspell_word(word.text, rng) + question[word.end :]
    label = " ".join(word.text for word in words) or "?"
    return Perturbation(label, _FINAL_PUNCTUATION.sub("", question))


def _add_typos(example: AttackInput, get_weight: Callable[[Word], float]) -> list[Pair]:
    # A model that copies a misspelled option from the question has still chosen correctly.
    answer_words = {fold_case(word.text) for text in example.answers for word in split_words(text)}
    words = [
        word
        for word in split_words(example.question)
        if _can_misspell(word.text) and fold_case(word.text) not in answer_words
    ]
    if not words:
        return []
    words.sort(key=lambda word: -get_weight(word))
    count, rng = max(1, min(_WORD_COUNT, len(words) // 2)), example.create_rng()
    top_words, bottom_words = words[:count], words[count:][-count:]
    return [
        (
            _misspell_words(example.question, top_words, rng),
            _misspell_words(example.question, bottom_words, rng),
        )
        for _ in range(_TRIAL_COUNT)
    ]


def _add_guided_typos(example: AttackInput) -> list[Pair]:
    def sum_scores(word: Word) -> float:
        scored = example.explanation.words
        return abs(sum(s.score for s in scored if s.start < word.end and word.start < s.end))

    return _add_typos(example, sum_scores)


TYPOS_UNGUIDED = Attack(
    "typos-unguided",
    "Misspelling the question's longest words",
    "misspelling its shortest ones",
    lambda example: _add_typos(example, lambda word: len(word.text)),
    needs_english=False,
    is_retrieval_attack=True,
    needs_correct_answer=True,
    remedy="Correct the question's spelling before the model reads it, or train the model on "
    "misspelled questions.",
)
TYPOS = replace(
    TYPOS_UNGUIDED,
    name="typos",
    action="Misspelling the words that the model relies on",
    control="misspelling the words that it ignores",
    perturb=_add_guided_typos,
    guidance=Guidance.WORDS,
    unguided_name=TYPOS_UNGUIDED.name,
)
