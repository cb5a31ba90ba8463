"""SQuAD's exact match and token-overlap F1, with MLQA's rule for scripts without word spacing."""

import re
import string
from collections import Counter
from collections.abc import Callable, Sequence

import regex

from askwhy_server.text.segmentation import UNSPACED_SCRIPT

type Tokenizer = Callable[[str], tuple[str, ...]]

_UNSPACED_CHARACTER = regex.compile(UNSPACED_SCRIPT)
_UNICODE_PUNCTUATION = regex.compile(r"\p{P}")
_DELETE_PUNCTUATION = str.maketrans("", "", string.punctuation)


def has_unspaced_script(text: str) -> bool:
    """Return whether `text` has a character of Chinese, Japanese, Thai, Lao, Khmer or Burmese."""
    return not text.isascii() and bool(_UNSPACED_CHARACTER.search(text))


def normalize_answer(answer: str) -> tuple[str, ...]:
    """Return `split_words(answer)`, in which each character of an unspaced script is a token."""
    return _split_characters(answer) if has_unspaced_script(answer) else split_words(answer)


def _split_characters(answer: str) -> tuple[str, ...]:
    """Tokenize as MLQA's evaluator does for Chinese: it keeps articles, and no punctuation."""
    text = _UNICODE_PUNCTUATION.sub("", answer.lower().translate(_DELETE_PUNCTUATION))
    return tuple(_UNSPACED_CHARACTER.sub(r" \g<0> ", text).split())


def split_words(answer: str) -> tuple[str, ...]:
    """Return the lowercase tokens of `answer`, without articles and ASCII punctuation."""
    text = answer.lower().translate(_DELETE_PUNCTUATION)
    return tuple(re.sub(r"\b(?:a|an|the)\b", " ", text).split())


def compute_exact_match(answer: str, gold_answers: Sequence[str]) -> float:
    """Return 1 if `answer` equals one of `gold_answers` after normalization, else 0."""
    tokenize = _select_tokenizer(answer, gold_answers)
    return float(tokenize(answer) in _tokenize_gold_answers(gold_answers, tokenize))


def compute_f1(
    answer: str, gold_answers: Sequence[str], tokenize: Tokenizer | None = None
) -> float:
    """Return the maximum token-overlap F1 of `answer` over `gold_answers`, in [0, 1].

    By default, `tokenize` depends on whether any of the texts has an unspaced script.
    """
    tokenize = tokenize or _select_tokenizer(answer, gold_answers)
    tokens = Counter(tokenize(answer))
    return max(
        2 * (tokens & gold).total() / (tokens.total() + gold.total()) if gold else float(not tokens)
        for gold in map(Counter, _tokenize_gold_answers(gold_answers, tokenize))
    )


def _select_tokenizer(answer: str, gold_answers: Sequence[str]) -> Tokenizer:
    is_unspaced = any(map(has_unspaced_script, (answer, *gold_answers)))
    return _split_characters if is_unspaced else split_words


def _tokenize_gold_answers(
    gold_answers: Sequence[str], tokenize: Tokenizer
) -> list[tuple[str, ...]]:
    return [tokens for tokens in map(tokenize, gold_answers) if tokens] or [()]
