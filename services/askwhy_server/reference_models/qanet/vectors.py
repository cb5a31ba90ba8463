"""Builds the vocabulary and its frozen word vectors, from a GloVe text file or at random."""

import gzip
import zlib
from collections import Counter
from collections.abc import Container, Iterator, Mapping
from pathlib import Path

import numpy as np

from askwhy.errors import InvalidInput
from askwhy_server.inference.batch import Array
from askwhy_server.reference_models.qanet.words import normalize_word

_RANDOM_VECTOR_SIZE, _RANDOM_MIN_COUNT = 50, 2


def build_word_vectors(
    word_counts: Mapping[str, int], path: Path | None, unseen_limit: int, seed: int
) -> tuple[list[str], Array]:
    """Return the words by descending training frequency, and their vectors [word, vector_size].

    From the GloVe file at `path`, keep the words in `word_counts` and the first `unseen_limit`
    lines. Without a file, each word that occurs twice gets a random vector from `seed`.
    """
    required_words = {*word_counts, *map(normalize_word, word_counts)}
    pretrained = _read_vectors(path, required_words, unseen_limit) if path else {}
    counts = Counter(dict.fromkeys(pretrained, 0))
    for word, count in word_counts.items():
        entry = word if word in pretrained else normalize_word(word)
        if entry in pretrained or not path:
            counts[entry] += count
    words = [word for word, count in counts.most_common() if path or count >= _RANDOM_MIN_COUNT]
    if not words or not counts[words[0]]:
        raise InvalidInput(
            f"{path} has no word of the training data; give vectors for its language"
            if path
            else "no word occurs twice in the training data; give more questions"
        )
    if path:
        vectors = np.stack([pretrained[word] for word in words])
        vectors -= vectors.mean(0)
    else:
        rng = np.random.default_rng(seed)
        vectors = rng.standard_normal((len(words), _RANDOM_VECTOR_SIZE), np.float32)
    # At unit RMS, dot products are proportional to cosines, and one learning rate suits any file.
    return words, vectors / np.sqrt((vectors**2).mean(1, keepdims=True)).clip(1e-12)


def _read_vectors(path: Path, words: Container[str], unseen_limit: int) -> dict[str, Array]:
    vectors: dict[str, Array] = {}
    vector_size = 0
    for line_number, line in enumerate(_read_lines(path), 1):
        word, _, values = line.rstrip().partition(" ")
        if not word or (line_number == 1 and word.isdigit() and values.isdigit()):
            continue  # word2vec and fastText files start with the word count and the vector size.
        value_count = values.count(" ") + 1
        vector_size = vector_size or value_count
        is_required = line_number <= unseen_limit or word in words
        try:
            if value_count < vector_size:
                raise ValueError
            # The largest GloVe file has words that contain spaces, which match no token.
            if value_count == vector_size and is_required and word not in vectors:
                vectors[word] = np.asarray_chkfinite(values.split(" "), np.float32)
        except ValueError:
            raise InvalidInput(
                f"{path}: line {line_number:,} is not a word and {vector_size} numbers; "
                "give a complete GloVe text file"
            ) from None
    return vectors


def _read_lines(path: Path) -> Iterator[str]:
    open_file = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with open_file(path, "rt", encoding="utf-8", newline="\n") as file:
            yield from file
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or "it is truncated, or not in GloVe's text format"
        raise InvalidInput(f"cannot read the vectors {path}: {cause}") from None
