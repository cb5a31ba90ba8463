"""A network's word vocabulary and its answer classes."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from askwhy.errors import InvalidInput
from askwhy_server.datasets import Metric
from askwhy_server.text.segmentation import find_word_spans

PAD_ID = 0
"""The id of padding, of the baseline token and of every unknown word."""
_QUESTION_MARKS = ("?", "？")


def split_question(question: str) -> list[tuple[str, int, int]]:
    """Return the normalized text, start and end of each word and punctuation mark except "?".

    Normalization applies lower case, Unicode NFC and ASCII apostrophes.
    """
    return [
        (unicodedata.normalize("NFC", word.lower()).replace("’", "'"), start, end)
        for start, end in find_word_spans(question)
        if (word := question[start:end]) not in _QUESTION_MARKS
    ]


class Vocabulary:
    """Assigns ids from 1 to `words`. Each (alias, word) in `aliases` shares that word's id.

    An alias that is itself in `words` keeps its own id.
    """

    pad_id = PAD_ID

    def __init__(self, words: Sequence[str], aliases: Iterable[tuple[str, str]] = ()) -> None:
        self.words = list(words)
        ids = {word: word_id for word_id, word in enumerate(self.words, PAD_ID + 1)}
        self._ids = {alias: ids.get(word, PAD_ID) for alias, word in aliases} | ids

    @classmethod
    def from_questions(cls, questions: Iterable[str]) -> Self:
        """Build the vocabulary of all words in `questions`, by descending frequency."""
        word_counts: Counter[str] = Counter()
        for question, count in Counter(questions).items():
            for word, _, _ in split_question(question):
                word_counts[word] += count
        return cls(_sort_by_frequency(word_counts))

    def __len__(self) -> int:
        """Return the number of embedding rows, including `PAD`."""
        return len(self.words) + 1

    def tokenize(self, question: str) -> list[tuple[int, int, int]]:
        """Return each word's id, and its start and end in `question`."""
        words = split_question(question)
        return [(self._ids.get(word, PAD_ID), start, end) for word, start, end in words]

    def encode(self, question: str) -> NDArray[np.int64]:
        """Return the ids [token] of `question`, or a single `PAD` if it has no words."""
        return np.array(
            [word_id for word_id, _, _ in self.tokenize(question)] or [PAD_ID], np.int64
        )


class AnswerClasses:
    """A classifier's labels. Answers that `metric` treats as equal, like "two" and "2", are one."""

    def __init__(self, answers: Sequence[str], metric: Metric) -> None:
        self.answers, self._metric = list(answers), metric
        self._indices = {metric.normalize(text): index for index, text in enumerate(self.answers)}

    @classmethod
    def from_answers(cls, answers: Iterable[str], metric: Metric, limit: int | None = None) -> Self:
        """Keep the `limit` most frequent classes (default: all), in their most frequent form."""
        variants: defaultdict[Hashable, Counter[str]] = defaultdict(Counter)
        for answer, count in Counter(answers).items():
            variants[metric.normalize(answer)][answer] = count
        totals = {_sort_by_frequency(counts)[0]: counts.total() for counts in variants.values()}
        return cls(_sort_by_frequency(totals)[:limit], metric)

    def __len__(self) -> int:
        return len(self.answers)

    def find_index(self, answer: str) -> int | None:
        """Return the class index of `answer`, or None if it has no class."""
        return self._indices.get(self._metric.normalize(answer))

    def get_index(self, answer: str) -> int:
        """Return the class index of `answer`, or raise `InvalidInput` if it has no class."""
        if (index := self.find_index(answer)) is None:
            raise InvalidInput(
                f"answer is not among the {len(self):,} that this model chooses from; "
                "its network.json lists them"
            )
        return index


def _sort_by_frequency(counts: dict[str, int]) -> list[str]:
    return sorted(counts, key=lambda text: (-counts[text], text))
