"""Tokenizes text, and encodes each word as an id, UTF-8 bytes and hashed character trigrams."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import regex
import xxhash

from askwhy_server.inference.batch import Array

MAX_WORD_BYTES = 16
TRIGRAM_BUCKETS = 128
UNKNOWN_ID = 0
PAD_TOKEN = ""
NULL_TOKEN = " "
"""The first token of each window, which means "no answer". The tokenizer never produces it."""

# GloVe's tokenization: "'s" and "n't" are separate tokens, and "1,500" and "2.5" are single ones.
_TOKEN_PATTERN = regex.compile(
    r"\w+?(?=n['’]t\b)|n['’]t\b|(?<=\w)['’](?:s|re|ve|ll|d|m)\b|\d+(?:[.,]\d+)+|\w+|(?=\S)\X"
)


def find_token_offsets(text: str) -> list[tuple[int, int]]:
    return [match.span() for match in _TOKEN_PATTERN.finditer(text)]


def normalize_word(word: str) -> str:
    return word.lower().replace("’", "'")


class EncodedWords(NamedTuple):
    """The inputs of the embedding layer. `PAD_TOKEN`, which is also the baseline, is all zeros."""

    ids: Array
    """[word]: the vocabulary id, or `UNKNOWN_ID`."""
    characters: Array
    """[word, MAX_WORD_BYTES]: the first UTF-8 bytes, so no character vocabulary is needed."""
    trigrams: Array
    """[word, TRIGRAM_BUCKETS]: signed counts of hashed trigrams, which match unknown words too."""

    def select_rows(self, indices: Array) -> "EncodedWords":
        return EncodedWords(*(array[indices] for array in self))


class Vocabulary:
    """Assigns ids from 1 to `words`."""

    def __init__(self, words: Sequence[str]) -> None:
        self._ids = {word: word_id for word_id, word in enumerate(words, UNKNOWN_ID + 1)}

    def encode(self, words: Sequence[str]) -> EncodedWords:
        """Encode `words`. Each is looked up verbatim, and then in its normalized form."""
        ids = np.zeros(len(words), np.int64)
        prefixes = np.array([word.encode() for word in words], f"S{MAX_WORD_BYTES}")
        trigrams = np.zeros((len(words), TRIGRAM_BUCKETS), np.int8)
        for index, word in enumerate(words):
            normalized = normalize_word(word)
            ids[index] = self._ids.get(word) or self._ids.get(normalized, UNKNOWN_ID)
            delimited = f"<{normalized[: 2 * MAX_WORD_BYTES]}>"
            for start in range(len(delimited) - 2):
                # Two buckets per trigram: with one, a collision could make two short words equal.
                for byte in xxhash.xxh3_64_digest(delimited[start : start + 3].encode())[:2]:
                    trigrams[index, byte // 2] += 1 if byte % 2 else -1
        return EncodedWords(ids, prefixes[:, None].view(np.uint8), trigrams)
