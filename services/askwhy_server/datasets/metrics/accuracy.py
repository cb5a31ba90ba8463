"""Short-answer accuracy: VQA's official consensus accuracy, and normalized exact match."""

import re
import unicodedata
from collections.abc import Sequence

VQA_ANNOTATOR_COUNT = 10
_ARTICLES = ("a", "an", "the")
_NUMBER_WORDS = "zero one two three four five six seven eight nine ten"
_NUMERALS = {word: str(value) for value, word in enumerate(_NUMBER_WORDS.split())} | {"none": "0"}
_VQA_PUNCTUATION = ';/[]"{}()=+\\_-><@`,?!'
# The official evaluator does not treat "its", "well", "were" or "shell" as a contraction.
_CONTRACTION = re.compile(
    r"(ai|are|ca|could|did|does|do|had|has|have|is|might|must|need|ought|sha|should|was|were|wo"
    r"|would)nt(ve)?|(could|might|must|not|should|they|we|what|where|who|would|you)ve"
    r"|(he|how|it|someone|something|there|they|where|who|you)d(ve)?|(she|we|somebody)dve"
    r"|(how|it|somebody|someone|something|they|what|who|why|you)ll|(there|they|what|why|you)re"
    r"|(he|how|somebody|someone|that|there|what|when|where|who|why)s|maam|oclock|twas|yall"
)
_ITEM_SEPARATOR = re.compile(r"(?<!\d),|,(?!\d)| \| ")
# Group 1 matches punctuation that changes a value, as in "-5", "2.5", "1,5", "B-" and "C#".
_PUNCTUATION = re.compile(r"((?<!\w)-(?=\d)|\.(?=\d)|,(?!\d{3}\b)|(?<=\w)[-#]$)|[^\w\s]|_")


def normalize_vqa_text(answer: str) -> tuple[str, ...]:
    """Return the lowercase tokens of `answer`, without articles, punctuation or number words."""
    text = _normalize_whitespace(answer)
    has_grouped_digits = re.search(r"\d,\d", text)
    replacements = {
        ord(mark): "" if has_grouped_digits or f"{mark} " in text or f" {mark}" in text else " "
        for mark in _VQA_PUNCTUATION
    }
    words = re.sub(r"\.(?!\d)", "", text.translate(replacements)).lower().split()
    return tuple(_normalize_vqa_word(word) for word in words if word not in _ARTICLES)


def compute_vqa_accuracy(answer: str, gold_answers: Sequence[str]) -> float:
    """Return the consensus accuracy in [0, 1]; with under 10 `gold_answers`, exact match."""
    if (count := len(gold_answers)) < VQA_ANNOTATOR_COUNT:
        return float(normalize_vqa_text(answer) in map(normalize_vqa_text, gold_answers or [""]))
    is_unanimous = len(set(map(_normalize_whitespace, gold_answers))) == 1
    normalize = _normalize_whitespace if is_unanimous else normalize_vqa_text
    matches = [normalize(gold) for gold in gold_answers].count(normalize(answer))
    # The leave-one-out mean of min(1, matching annotators / 3).
    return (matches * min(3, matches - 1) + (count - matches) * min(3, matches)) / (3 * count)


def _normalize_vqa_word(word: str) -> str:
    letters = word.replace("'", "")
    return letters if _CONTRACTION.fullmatch(letters) else _NUMERALS.get(word, word)


def _normalize_whitespace(text: str) -> str:
    return text.replace("\n", " ").replace("\t", " ").strip()


def normalize_answer(answer: str) -> frozenset[str]:
    """Split `answer` at commas and " | ", and remove case, articles and punctuation."""
    text = unicodedata.normalize("NFKC", answer).casefold().replace("−", "-").strip()
    items = set()
    for item in _ITEM_SEPARATOR.split(text):
        words = _PUNCTUATION.sub(_replace_punctuation, item.strip()).split()
        words = [word for word in words if word not in _ARTICLES] or words
        items.add(" ".join(_NUMERALS.get(word, word) for word in words))
    return frozenset(items - {""} or {text})


def compute_accuracy(answer: str, gold_answers: Sequence[str]) -> float:
    """Return 1 if `answer` has the same normalized items as one of `gold_answers`, else 0."""
    return float(normalize_answer(answer) in map(normalize_answer, gold_answers or [""]))


def _replace_punctuation(match: re.Match[str]) -> str:
    if match[1] or not unicodedata.category(match[0]).startswith("P"):
        return match[0]
    return "" if match[0] in ",'’" else " "
