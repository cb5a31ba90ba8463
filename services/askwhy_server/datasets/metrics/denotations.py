"""Denotations (answers that are sets of items), matched by WikiTableQuestions' official rules."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

_ESCAPED_ITEM = re.compile(r"(?:\\[\\|]|[^|])+")
_ESCAPE_SEQUENCE = re.compile(r"\\([\\|])")
_NEEDS_ESCAPE = re.compile(r"\||\\(?=[\\|])")
_TO_ASCII_PUNCTUATION = str.maketrans("‘’´`“”‐‑‒–—−", "''''\"\"------")
_CITATION_MARKS = "•♦†‡*#+"
_QUOTED_TEXT = re.compile(r'"([^"]*)"')
_DATE_PATTERN = re.compile(r"(\d{1,9}|xx|xxxx)-(\d{1,9}|xx)-(\d{1,9}|xx)")

Date = tuple[int | None, ...]


def format_items(items: Iterable[str]) -> str:
    r"""Join `items` into one answer, such as "Chile | Peru". A "|" in an item becomes "\|"."""
    return " | ".join(_NEEDS_ESCAPE.sub(r"\\\g<0>", item.strip()) for item in items)


def split_items(answer: str) -> list[str]:
    """Return the non-empty items of `answer`. This is the inverse of `format_items`."""
    items = (_ESCAPE_SEQUENCE.sub(r"\1", item).strip() for item in _ESCAPED_ITEM.findall(answer))
    return [item for item in items if item]


@dataclass(frozen=True, slots=True)
class DenotationItem:
    """One element of a denotation: its normalized `text`, and its number or date, if any."""

    text: str
    value: float | Date | None

    @classmethod
    def from_text(cls, text: str) -> "DenotationItem":
        return cls(_normalize_text(text), _parse_value(text))

    @property
    def identity(self) -> object:
        """The key for deduplication: `value`, or `text` if `value` is None."""
        return self.text if self.value is None else self.value

    def is_equivalent(self, other: "DenotationItem") -> bool:
        """Return whether the texts or the values are equal. Numbers have a tolerance of 1e-6."""
        if isinstance(self.value, float) and isinstance(other.value, float):
            return self.text == other.text or abs(self.value - other.value) < 1e-6
        return self.text == other.text or self.identity == other.identity


def parse_items(answer: str) -> list[DenotationItem]:
    """Return the distinct items of `answer`, keeping the first occurrence of each duplicate."""
    items = map(DenotationItem.from_text, reversed(split_items(answer)))
    return list({item.identity: item for item in items}.values())


def normalize_denotation(answer: str) -> frozenset[object]:
    """Return the set of the `Item.identity` keys of `answer`."""
    return frozenset(item.identity for item in parse_items(answer))


def compute_denotation_accuracy(answer: str, gold_answers: Sequence[str]) -> float:
    """Return 1 if `answer` matches every item of a gold answer with as many items, else 0."""
    actual = parse_items(answer)
    for expected in map(parse_items, gold_answers or [""]):
        matches = (any(map(item.is_equivalent, actual)) for item in expected)
        if len(expected) == len(actual) and all(matches):
            return 1.0
    return 0.0


def _parse_value(text: str) -> float | Date | None:
    """Parse a finite number or a yyyy-mm-dd date, in which "xx" marks an unknown part."""
    try:
        number = float(text)
    except ValueError:
        if not (date := _DATE_PATTERN.fullmatch(text.strip().lower())):
            return None
    else:
        return number if math.isfinite(number) and "_" not in text else None
    year, month, day = (None if "x" in part else int(part) for part in date.groups())
    if month is None and day is None:
        return None if year is None else float(year)
    is_valid = (month is None or 1 <= month <= 12) and (day is None or 1 <= day <= 31)
    return (year, month, day) if is_valid else None


def _normalize_text(text: str) -> str:
    if not text.isascii():
        characters = unicodedata.normalize("NFKD", text)
        text = "".join(char for char in characters if unicodedata.category(char) != "Mn")
    text, previous_text = text.translate(_TO_ASCII_PUNCTUATION).strip(), None
    while text != previous_text:
        previous_text, text = text, _remove_trailing_note(text.rstrip(_CITATION_MARKS)).strip()
        if match := _QUOTED_TEXT.fullmatch(text):
            text = match[1].strip()
    return " ".join(text.removesuffix(".").lower().split())


def _remove_trailing_note(text: str) -> str:
    """Remove a trailing "[citation]" or " (remark)" that follows other text, or a sole "[1]"."""
    for opening, closing in (("[", "]"), (" (", ")")):
        if text.endswith(closing):
            start = text.find(opening, max(1, text.rfind(closing, 0, -1) + 1))
            if start > 0:
                return text[:start]
    return "" if text[:1] + text[-1:] == "[]" and text[1:-1].isdigit() else text
