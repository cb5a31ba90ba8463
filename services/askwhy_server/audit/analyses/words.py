"""The words with the highest and the lowest attribution, over both splits."""

from msgspec import Struct

from askwhy_server.attack.scoring import CORRECT_THRESHOLD
from askwhy_server.attack.vocabulary import WordAccumulator, is_content_word
from askwhy_server.audit.analyses.base import Analysis, SummaryFields
from askwhy_server.audit.run_directory import Record

_MAX_WORDS = 12


class WordMetrics(Struct, frozen=True):
    word: str
    count: int
    top: int
    """The word's number of votes in the ranking."""
    share: float
    """The word's mean percentage of a question's summed absolute scores."""


class WordAnalysis(Analysis):
    includes_selection_split = True

    def __init__(self) -> None:
        self._words = WordAccumulator()

    def update(self, record: Record) -> None:
        self._words.add(record.report.explanation, record.report.original >= CORRECT_THRESHOLD)

    def compute(self) -> SummaryFields:
        important, ignored = [], []
        for word in self._words.rank_words():
            usage = self._words.usage[word]
            metrics = WordMetrics(word, usage.count, usage.votes, 100 * usage.share / usage.count)
            if usage.votes:
                important.append(metrics)
            elif usage.count > 1 and is_content_word(word):  # Other words are uninformative.
                ignored.append(metrics)
        ignored.sort(key=lambda metrics: (metrics.share, -metrics.count))
        return {"relied_on": important[:_MAX_WORDS], "ignored": ignored[:_MAX_WORDS]}
