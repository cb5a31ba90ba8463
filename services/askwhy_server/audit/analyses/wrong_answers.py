"""Counts the wrong answers by cause, and selects the failures that a report leads with."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import chain, zip_longest

from msgspec import Struct

from askwhy.v1.attack_pb2 import EXPECTATION_CHANGE, AttackResult
from askwhy_server.attack.behavior import get_expected_answers
from askwhy_server.attack.scoring import select_example_trial
from askwhy_server.audit.analyses.base import Analysis, SummaryFields
from askwhy_server.audit.answers import AuditedAnswer, Citation
from askwhy_server.audit.diagnosis import Cause, is_diagnosable, is_unanswerable
from askwhy_server.audit.questions import AuditQuestion
from askwhy_server.audit.regression_gate import Comparison
from askwhy_server.audit.run_directory import Record

_MAX_FAILURES, _MAX_LEADING_FAILURES = 5, 3
_REGRESSION_GROUP = "regression"


class DiagnosisMetrics(Struct, frozen=True):
    answerable: int
    """The number of answered questions whose gold answer is not an abstention."""
    causes: dict[Cause, int]
    """Their wrong answers by cause, the most common first."""
    unanswerable: int
    unanswerable_answered: int
    """Those of `unanswerable` on which the model did not abstain."""
    abstentions_scored_wrong: int
    """Those of `unanswerable` on which it abstained in words that the metric does not accept."""
    unattributed: int
    """The diagnoses that located a source by word overlap alone."""


class Failure(Struct, frozen=True, omit_defaults=True):
    """A wrong answer to an original question, or to the edit of an `attack`."""

    id: str
    question: str
    """The question as it was sent."""
    answer: str
    expected: list[str]
    """Empty if the model should have abstained."""
    earlier_answer: str | None = None
    """The correct answer of the reference audit, or with `attack` the one without the edit."""
    cause: Cause | None = None
    source: Citation | None = None
    evidence: Citation | None = None
    attack: str | None = None
    edit: str | None = None
    """The attack's change to the context. None if it changed the question."""


class _FailureGroups:
    """Keeps the most confident failures of each group, such as a cause or an attack."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._failures: defaultdict[str, list[tuple[float, Failure]]] = defaultdict(list)

    def add(self, group: str, failure: Failure, probability: float) -> None:
        self.counts[group] += 1
        failures = [*self._failures[group], (probability, failure)]
        self._failures[group] = sorted(failures, key=lambda pair: -pair[0])[:_MAX_FAILURES]

    def interleave_groups(self, leading_groups: Iterable[str]) -> list[Failure]:
        """Return `leading_groups` in turns, and then the others in turns, the largest first."""
        leading = [group for group in leading_groups if group in self.counts]
        others = [group for group, _ in self.counts.most_common() if group not in leading]
        rounds = (zip_longest(*map(self._failures.__getitem__, part)) for part in (leading, others))
        return [pair[1] for pairs in chain(*rounds) for pair in pairs if pair]


class WrongAnswerAnalysis(Analysis):
    includes_selection_split = True

    def __init__(self, questions: Iterable[AuditQuestion], comparison: Comparison | None) -> None:
        self._examples = {item.key: item.example for item in questions}
        regressions = comparison.regressions if comparison else ()
        self._earlier_answers = {(item.id, item.question): item.before for item in regressions}
        measures = comparison.measures if comparison else {}
        self._worse_measures = [name for name in measures if measures[name].verdict == "worse"]
        self._counts: Counter[str] = Counter()
        self._causes: Counter[Cause] = Counter()
        self._wrong_answers, self._broken_answers = _FailureGroups(), _FailureGroups()

    def update(self, record: Record) -> None:
        answer = AuditedAnswer(self._examples[record.key], record)
        if is_diagnosable(answer.example):
            self._counts["unanswerable" if is_unanswerable(answer.example) else "answerable"] += 1
        if answer.is_wrong:
            self._add_wrong_answer(answer)
        for result in record.report.results:
            # An unchanged answer to a shortened question is often the only sensible one.
            if result.expectation != EXPECTATION_CHANGE:
                self._add_broken_answer(answer, result)

    def _add_wrong_answer(self, answer: AuditedAnswer) -> None:
        example, explanation = answer.example, answer.record.report.explanation
        if diagnosis := answer.diagnose_answer():
            self._causes[diagnosis.cause] += 1
            self._counts["unattributed"] += bool(diagnosis.source and not diagnosis.is_attributed)
        failure = Failure(
            answer.record.id,
            example.question,
            explanation.answer,
            list(example.answers or ()),
            earlier_answer=self._earlier_answers.get((answer.record.id, example.question)),
            cause=diagnosis.cause if diagnosis else None,
            source=answer.cite_source(diagnosis.source) if diagnosis else None,
            evidence=answer.cite_source(diagnosis.evidence) if diagnosis else None,
        )
        group = _REGRESSION_GROUP if failure.earlier_answer is not None else failure.cause or ""
        self._wrong_answers.add(group, failure, explanation.probability)

    def _add_broken_answer(self, answer: AuditedAnswer, result: AttackResult) -> None:
        if not (trial := select_example_trial(result)):
            return
        example, original_answer = answer.example, answer.record.report.explanation.answer
        references = [original_answer] if example.answers is None else example.answers
        edited_texts = trial.replaced_text, trial.planted_text
        failure = Failure(
            answer.record.id,
            trial.question,
            trial.answer,
            get_expected_answers(result.expectation, references, *edited_texts),
            earlier_answer=original_answer,
            attack=result.name,
            edit=trial.edit if trial.HasField("context") else None,
        )
        self._broken_answers.add(result.name, failure, trial.probability)

    def compute(self) -> SummaryFields:
        counts, causes = self._counts, dict(self._causes.most_common())
        diagnosis = DiagnosisMetrics(
            answerable=counts["answerable"],
            unanswerable=counts["unanswerable"],
            unanswerable_answered=causes.pop("unanswerable", 0),
            abstentions_scored_wrong=causes.pop("abstained", 0),
            causes=causes,
            unattributed=counts["unattributed"],
        )
        return {
            "wrong": self._wrong_answers.counts.total(),
            "diagnosis": diagnosis if diagnosis.answerable or diagnosis.unanswerable else None,
            "worst_failures": self._select_failures(),
        }

    def _select_failures(self) -> list[Failure]:
        """Lead with wrong answers to real questions, and keep room for those that attacks broke."""
        first = self._wrong_answers.interleave_groups([_REGRESSION_GROUP])
        second = self._broken_answers.interleave_groups(self._worse_measures)
        first_count = max(_MAX_LEADING_FAILURES, _MAX_FAILURES - len(second))
        return [*first[:first_count], *second][:_MAX_FAILURES]
