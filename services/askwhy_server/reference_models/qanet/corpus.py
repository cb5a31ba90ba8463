"""Validates the training questions, and caches their tokens in memory-mapped arrays."""

import json
from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Self

import numpy as np
import regex

from askwhy.errors import InvalidInput
from askwhy_server.datasets import Example, read_dataset
from askwhy_server.inference.batch import Array
from askwhy_server.reference_models.qanet.words import NULL_TOKEN, PAD_TOKEN, find_token_offsets
from askwhy_server.storage.atomic import write_atomically

FORMAT = 1
SPECIAL_TOKENS = (PAD_TOKEN, NULL_TOKEN)
_MAX_SENTENCE_TOKENS = 120
_SENTENCE_TERMINATORS = frozenset(".!?。！？")
_ROW_SHAPES = {"tokens": (), "sentences": (2,), "passages": (2,), "questions": (5,)}
"""The shape of one row of each array of a `Corpus`, in field order."""


def read_examples(path: Path, check_spans: bool) -> tuple[Sequence[Example], str]:
    """Return the examples in `path` and its digest. Each needs a passage and gold answers.

    With `check_spans`, each example's first answer must also occur in its passage.
    """
    dataset = read_dataset(path)
    errors = [str(row_error) for row_error in dataset.problems]
    for example in dataset.examples:
        if example.passage is None:
            errors.append(f"question {example.id!r} has no passage, which QANet needs")
        elif example.answers is None:
            errors.append(f"question {example.id!r} has no answers")
        elif check_spans and example.answers and _find_answer_start(example) < 0:
            location = "in the passage" if example.answer_start is None else "at its answer_start"
            answer = example.answers[0][:60]
            errors.append(f"question {example.id!r}: its answer {answer!r} is not {location}")
    if errors:
        suffix = f", and {len(errors) - 1:,} more" if len(errors) > 1 else ""
        raise InvalidInput(f"{path}: {errors[0]}; correct or remove it{suffix}")
    return dataset.examples, dataset.digest


def _find_answer_start(example: Example) -> int:
    """Return the first answer's character offset, or -1. Whole-word matches are preferred."""
    assert example.passage is not None and example.answers
    passage, answer, start = example.passage, example.answers[0], example.answer_start
    if start is not None:
        return start if start >= 0 and passage.startswith(answer, start) else -1
    match = regex.search(rf"(?<!\w){regex.escape(answer)}(?!\w)", passage)
    return match.start() if match else passage.find(answer)


def group_by_passage(examples: Sequence[Example]) -> dict[str, list[Example]]:
    groups = defaultdict(list)
    for example in examples:
        groups[example.passage or ""].append(example)
    return groups


@dataclass(frozen=True)
class Corpus:
    """A tokenized dataset. Every start and end is an index into `tokens`."""

    words: list[str]
    """`SPECIAL_TOKENS`, followed by each distinct word."""
    word_counts: dict[str, int]
    """The frequency of each word, without the special tokens."""
    tokens: Array
    """All passages and questions concatenated, as indices into `words`."""
    sentences: Array
    """[sentence, (start, end)]. No answer crosses a sentence boundary."""
    passages: Array
    """[passage, 2]: the half-open range of its rows in `sentences`."""
    questions: Array
    """[question, (start, end, passage start, first answer token, last answer token)].

    Both answer indices are -1 for an unanswerable question.
    """

    @classmethod
    def from_examples(cls, examples: Sequence[Example], digest: str, cache_directory: Path) -> Self:
        """Tokenize `examples` unless they are cached under their count and the file's `digest`."""
        directory = cache_directory / f"squad-{FORMAT}-{digest[:16]}-{len(examples)}"
        if not (directory / "words.json").is_file():
            _write_corpus(examples, directory)
        words, counts = json.loads((directory / "words.json").read_bytes())
        arrays = (np.load(directory / f"{name}.npy", mmap_mode="r") for name in _ROW_SHAPES)
        word_counts = dict(list(zip(words, counts, strict=True))[len(SPECIAL_TOKENS) :])
        return cls(words, word_counts, *map(np.asarray, arrays))

    def split_passages(self, max_tokens: int) -> Array:
        """Return chunks [chunk, (start, end)] of whole sentences, with at most `max_tokens` each.

        A longer sentence forms a chunk by itself.
        """
        chunks: list[list[int]] = []
        for first_sentence, end_sentence in self.passages.tolist():
            chunks.append(self.sentences[first_sentence].tolist())
            for start, end in self.sentences[first_sentence + 1 : end_sentence].tolist():
                if end - chunks[-1][0] <= max_tokens:
                    chunks[-1][1] = end
                else:
                    chunks.append([start, end])
        return np.array(chunks)


def _write_corpus(examples: Sequence[Example], directory: Path) -> None:
    word_indices = {word: index for index, word in enumerate(SPECIAL_TOKENS)}
    arrays = tokens, sentences, passages, questions = array("i"), array("q"), array("q"), array("q")

    def append_tokens(words: Sequence[str]) -> tuple[int, int]:
        tokens.extend(word_indices.setdefault(word, len(word_indices)) for word in words)
        return len(tokens) - len(words), len(tokens)

    for passage, passage_examples in group_by_passage(examples).items():
        offsets = find_token_offsets(passage)
        words = [passage[start:end] for start, end in offsets]
        (passage_start, _), (starts, ends) = append_tokens(words), zip(*offsets, strict=True)
        answer_interior: set[int] = set()
        for example in passage_examples:
            question, answer_span = example.question, [-1, -1]
            if example.answers:
                answer_start = _find_answer_start(example)
                first = bisect_right(ends, answer_start)
                last = bisect_left(starts, answer_start + len(example.answers[0])) - 1
                answer_interior.update(range(first + 1, last + 1))
                answer_span = [passage_start + first, passage_start + last]
            question_words = [question[start:end] for start, end in find_token_offsets(question)]
            questions.extend([*append_tokens(question_words), passage_start, *answer_span])
        sentence_starts = _find_sentence_starts(words, answer_interior)
        passages.extend([len(sentences) // 2, len(sentences) // 2 + len(sentence_starts)])
        for start, end in pairwise([*sentence_starts, len(words)]):
            sentences.extend([passage_start + start, passage_start + end])

    for (name, row_shape), values in zip(_ROW_SHAPES.items(), arrays, strict=True):
        with write_atomically(directory / f"{name}.npy") as path, path.open("wb") as file:
            np.save(file, np.reshape(values, (-1, *row_shape)))
    with write_atomically(directory / "words.json") as path:  # Written last: marks completion.
        path.write_text(json.dumps([list(word_indices), np.bincount(tokens).tolist()]))


def _find_sentence_starts(words: Sequence[str], excluded_indices: set[int]) -> list[int]:
    starts = [0]
    for index in range(2, len(words)):
        is_boundary = words[index - 1] in _SENTENCE_TERMINATORS and not words[index][0].islower()
        is_abbreviation = len(words[index - 2]) < 3 and words[index - 2].istitle()  # "St. Paul"
        is_too_long = index - starts[-1] >= _MAX_SENTENCE_TOKENS
        if ((is_boundary and not is_abbreviation) or is_too_long) and index not in excluded_indices:
            starts.append(index)
    return starts
