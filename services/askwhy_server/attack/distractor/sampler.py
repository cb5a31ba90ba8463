"""Sampling of words, names and numbers that do not occur in a question, passage or answer."""

import random
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress

from askwhy_server.text.english.lexicon import get_stems, parse_word_set
from askwhy_server.text.english.tokens import SMALL_NUMBERS

_STOP_WORDS = parse_word_set("a an the of and to in")
_GIVEN_NAMES = "Edgar Walter Oscar Victor Arthur Harold Simon Leonard Gordon Felix Hugo Martin"
_SURNAMES = """Whitaker Holloway Prescott Lambert Thornton Radcliffe Sinclair Mercer Dalton Fletcher
    Granger Hartley Kendall Langford Norwood Osborne Ramsey Sheldon Winslow Barlow"""
YEAR_RE = re.compile(r"\b(1\d|20)\d\d(?=s?\b)")
_WORD_RE = re.compile(r"\d+(?:[.,]\d+)*|[^\W\d_]+")


def extract_stems(text: str) -> set[str]:
    """Return the lowercase words and numbers of `text`, and their lemmas."""
    return {stem for word in set(_WORD_RE.findall(text.lower())) for stem in get_stems(word)}


class NoReplacementError(Exception):
    """No valid replacement exists, for example because every candidate is already in use."""


class ReplacementSampler:
    """Draws replacements from `rng` that share no stem with `texts` or with excluded words.

    `surnames` are preferred to the built-in ones.
    Every `sample` method raises `NoReplacementError` if no unused candidate remains.
    """

    def __init__(
        self, texts: Iterable[str], rng: random.Random, surnames: Sequence[str] = ()
    ) -> None:
        self._rng, self._surnames = rng, surnames
        self._used_stems = {stem for text in texts for stem in extract_stems(text)}

    def exclude_words(self, text: str) -> None:
        """Exclude the words of `text` from later samples."""
        self._used_stems.update(_WORD_RE.findall(text.lower()))

    def sample(self, candidates: Iterable[str]) -> str:
        """Return a random element of `candidates` that has no used stem, stop words aside."""
        used_stems = self._used_stems - _STOP_WORDS
        unused = [text for text in candidates if used_stems.isdisjoint(extract_stems(text))]
        if not unused:
            raise NoReplacementError
        return self._rng.choice(unused)

    def sample_surname(self) -> str:
        """Return a surname, which can also name a town or a company."""
        with suppress(NoReplacementError):
            return self.sample(self._surnames)
        return self.sample(_SURNAMES.split())

    def sample_full_name(self) -> str:
        """Return a given name followed by a surname."""
        return f"{self.sample(_GIVEN_NAMES.split())} {self.sample_surname()}"

    def sample_acronym(self) -> str:
        """Return three distinct uppercase consonants."""
        return self.sample("".join(self._rng.sample("BCDFGHJKLMNPRSTVW", 3)) for _ in range(20))

    def sample_number(self, original: str) -> str:
        """Return another number in the format of `original`, such as "14th" for "19th"."""
        if not any(character.isdecimal() for character in original):
            return self.sample(SMALL_NUMBERS.split())
        text = re.sub(r"\d+(?:[.,]\d+)*", lambda match: self._sample_digits(match[0]), original)
        if interval := re.fullmatch(r"(\d+)([-–])(\d+)(%?)", text):
            low, high = sorted(interval.group(1, 3), key=lambda bound: (len(bound), bound))
            return f"{low}{interval[2]}{high}{interval[4]}"
        return re.sub(r"(\d+)(st|nd|rd|th)\b", lambda match: _format_ordinal(match[1]), text)

    def _sample_digits(self, original: str) -> str:
        if YEAR_RE.fullmatch(original):
            step = 10 if original.endswith("0") else 1  # "1980s" must remain a decade.
            digits = self.sample(str(int(original) - offset) for offset in range(10, 70, step))
        elif original.isdecimal() and len(original) <= 2:
            value = int(original)
            low, high = (2, 19) if value < 10 else (11, 28) if value <= 31 else (32, 98)
            digits = self.sample(map(str, range(low, high + 1)))
        else:
            digits = self.sample(
                re.sub("[1-9]", lambda _: str(self._rng.randint(2, 9)), original) for _ in range(20)
            )
        self.exclude_words(digits)
        return digits


def _format_ordinal(digits: str) -> str:
    suffixes = {} if digits[-2:-1] == "1" else {"1": "st", "2": "nd", "3": "rd"}
    return digits + suffixes.get(digits[-1], "th")
