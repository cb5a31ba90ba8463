"""Splits text into words and sentences."""

from itertools import pairwise

import regex
import sentencex

# Scripts without word spacing are split per character; feature groups later merge them by token.
UNSPACED_SCRIPT = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_LETTERS = rf"(?:(?!{UNSPACED_SCRIPT})\w)+"
_WORD = regex.compile(rf"{_LETTERS}(?:(?:['’.-]|(?<=\d)[,:](?=\d)){_LETTERS})*|(?=\S)\X")


def find_word_spans(text: str) -> list[tuple[int, int]]:
    """Return the `(start, end)` character offsets of each word in `text`.

    "didn't", "U.S" and "1,500" are one span each. Any other punctuation character or emoji is a
    separate span.
    """
    return [match.span() for match in _WORD.finditer(text)]


def find_sentence_spans(text: str) -> list[tuple[int, int]]:
    """The start and end of each sentence, without outer whitespace. They cover all other text.

    The rules know the punctuation of every script, and English abbreviations.
    """
    starts = [boundary["start_index"] for boundary in sentencex.get_sentence_boundaries("en", text)]
    spans = []
    for start, end in pairwise(sorted({0, *starts, len(text)})):
        if sentence := text[start:end].strip():
            first = text.index(sentence[0], start)
            spans.append((first, first + len(sentence)))
    return spans
