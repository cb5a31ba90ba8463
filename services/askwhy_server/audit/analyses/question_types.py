"""The original and attacked scores by question type, such as "who" or "how many"."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

from msgspec import Struct

from askwhy_server.attack.vocabulary import fold_case, split_words
from askwhy_server.audit.analyses.attacks import is_scored
from askwhy_server.audit.analyses.base import Analysis, SummaryFields
from askwhy_server.audit.run_directory import Record
from askwhy_server.audit.statistics import Mean
from askwhy_server.text.english.tokens import AUXILIARIES, WH_WORDS
from askwhy_server.text.language import is_english


class QuestionTypeMetrics(Struct, frozen=True):
    count: int
    original: float
    scores: dict[str, float | None]
    """The score under each attack, by attack name. None if it scored no question of this type."""


def classify_question(question: str) -> str:
    """Return the first wh-word, or "how many", "yes/no", "other" or "not English"."""
    if not is_english(question):
        return "not English"
    words = [fold_case(word.text).removesuffix("'s") for word in split_words(question)]
    for word, next_word in pairwise([*words, ""]):
        if word == "how" and next_word in {"many", "much"}:
            return "how many"
        if word in WH_WORDS:
            return "who" if word in {"whom", "whose"} else word
        if word == words[0] and word in AUXILIARIES:
            return "yes/no"
    return "other"


class QuestionTypeAnalysis(Analysis):
    def __init__(self, attack_names: Sequence[str]) -> None:
        self._attack_names = attack_names
        self._original_scores: defaultdict[str, Mean] = defaultdict(Mean)
        self._attacked_scores: defaultdict[tuple[str, str], Mean] = defaultdict(Mean)

    def update(self, record: Record) -> None:
        question_type = classify_question(record.report.explanation.question)
        self._original_scores[question_type].add(record.report.original)
        for result in filter(is_scored, record.report.results):
            self._attacked_scores[question_type, result.name].add(result.score)

    def compute(self) -> SummaryFields:
        metrics = {}
        by_count = sorted(self._original_scores.items(), key=lambda item: (-item[1].count, item[0]))
        for label, original in by_count:
            scores = {name: self._attacked_scores[label, name].rate for name in self._attack_names}
            metrics[label] = QuestionTypeMetrics(original.count, original.points, scores)
        return {"question_types": metrics}
