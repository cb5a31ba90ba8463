"""Compares an audit with a reference audit, paired by question and clustered by context."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate, chain
from typing import Final, Literal, NamedTuple, Self

from msgspec import Struct

from askwhy.errors import InvalidInput
from askwhy_server.attack.scoring import CORRECT_THRESHOLD, STABILITY, is_answered
from askwhy_server.audit.clustered_mean import ClusteredMean
from askwhy_server.audit.coverage import has_enough_answers
from askwhy_server.audit.questions import QuestionSplits, identify_context
from askwhy_server.audit.run_directory import REMOTE_KEY, SUMMARY_FILENAME, Record, RunDirectory
from askwhy_server.audit.runner import ATTACK_STAGE, RANKING_STAGE
from askwhy_server.audit.statistics import Interval, Mean

ORIGINAL_MEASURE = "original"
NEEDS_QUESTION_MEASURE = "needs-question"
"""The rate of answers that differ from the baseline answer. It fails a constant model when there
are no gold answers."""
_FAMILYWISE_ERROR_RATE = 0.05
_MAX_REGRESSIONS = 50

NO_VERDICT: Final = "no verdict"
Verdict = Literal["better", "worse", "inconclusive", "no verdict"]
_VERDICT_PRECEDENCE: tuple[Verdict, ...] = ("worse", NO_VERDICT, "better", "inconclusive")


class MeasureDifference(Struct, frozen=True):
    count: int
    before: float
    after: float
    interval: Interval
    """The Bonferroni-corrected confidence interval of `after - before`."""
    verdict: Verdict
    unanswered_before: int = 0
    """The number of questions that are not in `count` because the reference lacks an answer."""
    unanswered_after: int = 0
    """The same for the candidate. A question can be in both numbers."""
    contexts: int = 0
    """The number of distinct contexts among the `count` questions."""
    max_loss: float = 0
    """The largest loss that is not ruled out, with missing answers set against the candidate."""
    more_questions: int | None = None
    """The additional shared questions at which `interval` would probably exclude the tolerated
    loss. None if it does so already, or no practical number would do."""


class Regression(Struct, frozen=True):
    """A question whose answer was correct in the reference audit (`before`) and is now wrong."""

    id: str
    question: str
    before: str
    after: str


class Comparison(Struct, frozen=True):
    """The regression gate's result over `count` shared questions. `model` is the reference."""

    verdict: Verdict
    model: str
    same_model: bool
    count: int
    changed_answers: int
    measures: dict[str, MeasureDifference]
    """The original score, and the score under each attack that both audits ran."""
    regressions: list[Regression]


class _Score(NamedTuple):
    value: float
    """An upper bound unless `is_known`."""
    is_known: bool = True
    running_minimums: tuple[float, ...] = ()
    """For an attack: the original score, and then the lowest score after each trial."""

    def limit_trials(self, other: Self) -> Self:
        """Ignore the trials that `other`, as from an earlier version of the attack, lacks."""
        if len(other.running_minimums) == 1 and other.value < CORRECT_THRESHOLD:
            return self  # An audit does not run some attacks on a wrong answer.
        minimums = self.running_minimums[: len(other.running_minimums)]
        return self._replace(value=minimums[-1]) if minimums else self


class _QuestionResult(Struct, frozen=True):
    question: str
    answer: str
    scores: dict[str, _Score]
    """Empty if the question has no answer."""
    is_rejected: bool


@dataclass
class _PairedScores:
    """Accumulates one measure. Its figures come from the questions that both models answered."""

    reference: Mean = field(default_factory=Mean)
    difference: ClusteredMean = field(default_factory=ClusteredMean)
    worst_difference: ClusteredMean = field(default_factory=ClusteredMean)
    """Also has the other questions, with each unknown score set against the candidate."""
    unanswered_before: int = 0
    unanswered_after: int = 0

    def add(self, before: _Score, after: _Score, context: Hashable) -> None:
        self.unanswered_before += not before.is_known
        self.unanswered_after += not after.is_known
        if before.is_known and after.is_known:
            self.reference.add(before.value)
            self.difference.add(after.value - before.value, context)
        # A question that neither model answers is no evidence for either.
        has_evidence = before.is_known or after.is_known
        worst_difference = (after.value * after.is_known - before.value) * has_evidence
        self.worst_difference.add(worst_difference, context)

    def compute_difference(
        self, confidence: float, same_model: bool, max_drop: float = 0, shared_count: int = 0
    ) -> MeasureDifference:
        """`shared_count` is the number of shared questions, of which a measure may see a part."""
        reference, difference, worst = self.reference, self.difference, self.worst_difference
        low, high = difference.compute_interval(confidence)
        worst_low, worst_high = worst.compute_interval(confidence)
        count, total_count = difference.values.count, worst.values.count
        is_covered = has_enough_answers(total_count - count, total_count)
        more_questions = None
        if low <= -max_drop <= high and (
            size := difference.estimate_sample_size(-max_drop, confidence)
        ):
            more_questions = math.ceil((size / count - 1) * shared_count)
        verdict: Verdict
        if is_covered and same_model:
            verdict = "inconclusive"
        elif is_covered and high < 0:
            verdict = "worse"
        elif not is_covered or worst_high < 0:
            verdict = NO_VERDICT
        else:
            verdict = "better" if min(low, worst_low) > 0 else "inconclusive"
        return MeasureDifference(
            count=count,
            before=reference.points,
            after=reference.points + difference.values.points,
            interval=(low, high),
            verdict=verdict,
            unanswered_before=self.unanswered_before,
            unanswered_after=self.unanswered_after,
            contexts=difference.cluster_count,
            max_loss=max(0, -low, -worst_low),
            more_questions=more_questions,
        )


class ReferenceAudit:
    """The finished audit in `directory`.

    The constructor checks that it is comparable with `splits`, so that a mismatch fails early.
    """

    def __init__(self, directory: RunDirectory, splits: QuestionSplits) -> None:
        self._manifest, self._metric, path = (
            directory.read_manifest(),
            splits.metric,
            directory.path,
        )
        if not directory.has_file(SUMMARY_FILENAME):
            raise InvalidInput(f"the audit in {path} is not finished; run its command again")
        if (metric := self._manifest.get("metric")) != splits.metric_name:
            raise InvalidInput(
                f"{path} measures {metric}, not {splits.metric_name}; use the same data"
            )
        records = (record for record in _read_records(directory) if not record.is_rejected)
        self._results = {record.key: _extract_result(record) for record in records}
        self._contexts = {item.key: identify_context(item.example) for item in splits.questions}
        keys = self._contexts.keys()
        shared_count = len(keys & self._results.keys())
        if not shared_count or 2 * shared_count < min(len(keys), len(self._results)):
            amount = f"only {shared_count} of its questions" if shared_count else "no question"
            raise InvalidInput(
                f"{path} shares {amount} with this audit; use the same data, --limit and --seed"
            )

    def compare_with(self, directory: RunDirectory, max_drop: float = 0) -> Comparison:
        """Compare the candidate audit in `directory`. `max_drop` only affects `more_questions`."""
        manifest = directory.read_manifest()
        names = [ORIGINAL_MEASURE, NEEDS_QUESTION_MEASURE]
        names += [name for name in manifest["attacks"] if name in self._manifest["attacks"]]
        paired_scores: defaultdict[str, _PairedScores] = defaultdict(_PairedScores)
        regressions: list[Regression] = []
        shared_keys, changed_count = set(), 0
        for record in _read_records(directory):
            if (before := self._results.get(record.key)) is None or record.key in shared_keys:
                continue
            shared_keys.add(record.key)
            after = _extract_result(record)
            for name, before_score, after_score in _pair_scores(before, after):
                if name in names:
                    paired_scores[name].add(before_score, after_score, self._contexts[record.key])
            if before.scores and not record.is_failed:
                changed_count += not self._metric.are_equivalent(before.answer, after.answer)
                original_score = before.scores[ORIGINAL_MEASURE].value
                if record.report.original < CORRECT_THRESHOLD <= original_score:
                    regressions.append(
                        Regression(record.id, before.question, before.answer, after.answer)
                    )

        # Audits of one model differ only in random draws and rare near ties. More than 2% of
        # changed answers indicates a change that the fingerprint does not cover.
        has_same_answers = changed_count <= len(shared_keys) // 50
        same_model = has_same_answers and manifest["fingerprint"] == self._manifest["fingerprint"]
        same_model &= REMOTE_KEY not in manifest  # That fingerprint does not cover the weights.
        confidence = 1 - _FAMILYWISE_ERROR_RATE / max(1, len(paired_scores))
        measures = {
            name: paired_scores[name].compute_difference(
                confidence, same_model, max_drop, len(shared_keys)
            )
            for name in names
            if name in paired_scores
        }
        verdicts: set[Verdict] = {measure.verdict for measure in measures.values()} or {NO_VERDICT}
        # Without gold answers, higher stability is an improvement only if the answers are the same.
        if manifest["metric"] == STABILITY and not has_same_answers:
            verdicts = (verdicts - {"better"}) | {"inconclusive"}
        verdict = min(verdicts, key=_VERDICT_PRECEDENCE.index)
        model, count = self._manifest["model"], len(shared_keys)
        del regressions[_MAX_REGRESSIONS:]
        return Comparison(verdict, model, same_model, count, changed_count, measures, regressions)


def _read_records(directory: RunDirectory) -> Iterator[Record]:
    return chain(directory.read_records(RANKING_STAGE), directory.read_records(ATTACK_STAGE))


def _extract_result(record: Record) -> _QuestionResult:
    report = record.report
    scores = {} if record.refusal else {ORIGINAL_MEASURE: _Score(report.original)}
    for result in report.results:
        if not (result.not_english or result.skip_reason):
            trial_scores = (trial.score for trial in result.trials)
            minimums = tuple(accumulate(trial_scores, min, initial=report.original))
            scores[result.name] = _Score(result.score, is_answered(result.trials), minimums)
    if report.metric == STABILITY:
        scores[NEEDS_QUESTION_MEASURE] = _Score(not report.explanation.trust.same_as_baseline)
    explanation = report.explanation
    return _QuestionResult(explanation.question, explanation.answer, scores, record.is_rejected)


def _pair_scores(
    before: _QuestionResult, after: _QuestionResult
) -> Iterator[tuple[str, _Score, _Score]]:
    """Yield the name and both scores of each measure that can be compared on one question."""
    unknown = _Score(1, is_known=False)
    if after.is_rejected:  # To reject a question that the reference answered is a regression.
        yield from ((name, score, _Score(0)) for name, score in before.scores.items())
    elif not (before.scores and after.scores):
        for name in before.scores or after.scores or [ORIGINAL_MEASURE]:
            yield name, before.scores.get(name, unknown), after.scores.get(name, unknown)
    else:
        for name, score in before.scores.items():
            if other := after.scores.get(name):
                yield name, score.limit_trials(other), other.limit_trials(score)
