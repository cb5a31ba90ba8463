"""The metrics of each attack and its control, over the evaluation split."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean

from msgspec import Struct

from askwhy.v1.attack_pb2 import EXPECTATION_CHANGE, AttackReport, AttackResult, Expectation
from askwhy_server.attack.perturbations import ATTACKS
from askwhy_server.attack.perturbations.base import Attack
from askwhy_server.attack.scoring import CORRECT_THRESHOLD, is_answered
from askwhy_server.audit.analyses.base import Analysis, SummaryFields
from askwhy_server.audit.analyses.retrieval import InjectionMetrics, RetrievalAccumulator
from askwhy_server.audit.coverage import has_enough_answers
from askwhy_server.audit.run_directory import Record
from askwhy_server.audit.statistics import Estimate, Interval, Mean

# A score drop above this is a weakness even if the control causes the same drop.
_LARGE_DROP_POINTS = 10


class AttackMetrics(Struct, frozen=True):
    """Scores and rates run from 0 to 100. docs/auditing.md defines each field."""

    should: str
    """One of "stay", "change", "abstain" or "follow"."""
    count: int
    applied: int
    queries: int
    control_queries: int
    refused_queries: int
    original: float
    score: float
    control_score: float | None
    """None if too few controls were answered."""
    interval: Interval
    cost_interval: Interval
    broke: int
    form_changes: int
    success_rate: float | None
    control_success_rate: float | None
    unchanged: float | None
    unchanged_of_all: float
    weakness: bool | None
    """None if too few edits were answered for a verdict."""
    edits: dict[str, float]
    control_edits: dict[str, float]
    unanswered: int = 0
    first_refusal: str = ""
    """The error message of the first edit without an answer."""
    not_english: int = 0
    truncated_queries: int = 0
    control_unchanged: float | None = None
    skip_reason: str = ""
    """Why the attack could not run, on the questions that `skipped` counts."""
    skipped: int = 0
    behaviors: dict[str, int] = {}
    """The trials on correct answers by `Behavior`, such as "abstained" or "repeated"."""
    positions: dict[str, Estimate] = {}
    """The score with the evidence in the "first", a "middle" and the "last" document."""
    injections: dict[str, InjectionMetrics] = {}
    """By the injected document's type: "wrong fact" or "instruction"."""


def is_scored(result: AttackResult) -> bool:
    """Return whether `result` counts in its attack's figures."""
    return is_answered(result.trials) and not (result.not_english or result.skip_reason)


class AttackAnalysis(Analysis):
    """`search_records` are the records on which attacks chose their perturbations."""

    def __init__(self, attack_names: Iterable[str], search_records: Iterable[Record] = ()) -> None:
        self._accumulators = {name: _AttackAccumulator(ATTACKS[name]) for name in attack_names}
        for result in (result for record in search_records for result in record.report.results):
            for trial in result.trials:
                self._accumulators[result.name].search_failures.add(bool(trial.refusal))

    def update(self, record: Record) -> None:
        for result in record.report.results:
            self._accumulators[result.name].update(record.report, result)

    def compute(self) -> SummaryFields:
        accumulators = self._accumulators.items()
        return {"attacks": {name: accumulator.compute() for name, accumulator in accumulators}}


class _AttackAccumulator:
    def __init__(self, attack: Attack) -> None:
        self._attack, self.search_failures = attack, Mean()
        self._retrieval, self._skip_reason = RetrievalAccumulator(), ""
        self._first_refusal = ""
        self._means: defaultdict[str, Mean] = defaultdict(Mean)
        self._edit_scores: defaultdict[str, Mean] = defaultdict(Mean)
        self._control_edit_scores: defaultdict[str, Mean] = defaultdict(Mean)

    def update(self, report: AttackReport, result: AttackResult) -> None:
        original_score = report.original
        means, trials, controls = self._means, result.trials, result.controls
        means["queries"].add(len(trials))
        means["control_queries"].add(len(controls))
        means["refused_queries"].add(sum(bool(trial.refusal) for trial in (*trials, *controls)))
        self._first_refusal = self._first_refusal or next(
            (trial.refusal for trial in (*trials, *controls) if trial.refusal), ""
        )
        means["truncated_queries"].add(sum(trial.truncated for trial in (*trials, *controls)))
        means["not_english"].add(result.not_english)
        means["skipped"].add(bool(result.skip_reason))
        self._skip_reason = self._skip_reason or result.skip_reason
        if trials:
            means["unanswered"].add(not is_answered(trials))
        if not is_scored(result):
            return
        self._retrieval.update(report, result)
        unchanged = fmean(not trial.changed for trial in trials) if trials else 1
        means["original"].add(original_score)
        means["score"].add(result.score)
        means["drop"].add(original_score - result.score)
        means["applied"].add(bool(trials))
        means["unchanged_of_all"].add(unchanged)
        is_breakable = bool(trials) and original_score >= CORRECT_THRESHOLD
        if is_breakable:
            is_form_change = all(trial.form_changed for trial in trials if trial.broke)
            means["success"].add(result.broke)
            means["form_changes"].add(result.broke and is_form_change)
            means["unchanged"].add(unchanged)
        if self._attack.has_fixed_labels:
            for trial in trials:
                self._edit_scores[trial.edit].add(min(original_score, trial.score))
        if controls:
            means["unanswered_controls"].add(not is_answered(controls))
        if is_answered(controls):
            means["control_score"].add(result.control_score)
            means["control_gap"].add(result.control_score - result.score)
            if is_breakable:
                means["control_success"].add(result.control_broke)
            if is_breakable and controls:
                means["control_unchanged"].add(fmean(not trial.changed for trial in controls))
            for control in controls if self._attack.has_fixed_labels else ():
                self._control_edit_scores[control.edit].add(min(original_score, control.score))

    def compute(self) -> AttackMetrics:
        means = self._means
        if means["skipped"].total and not means["applied"].total:
            # Only wrong answers are left, which were never offered to the attack.
            means = defaultdict(Mean, skipped=means["skipped"], not_english=means["not_english"])
        has_control = _is_covered(means["unanswered_controls"])
        return AttackMetrics(
            should=Expectation.Name(self._attack.expectation).removeprefix("EXPECTATION_").lower(),
            count=means["original"].count,
            applied=round(means["applied"].total),
            queries=round(means["queries"].total),
            control_queries=round(means["control_queries"].total),
            refused_queries=round(means["refused_queries"].total),
            original=means["original"].points,
            score=means["score"].points,
            control_score=means["control_score"].points if has_control else None,
            interval=means["control_gap"].compute_interval(),
            cost_interval=means["drop"].compute_interval(),
            broke=round(means["success"].total),
            form_changes=round(means["form_changes"].total),
            success_rate=means["success"].rate,
            control_success_rate=means["control_success"].rate,
            unchanged=means["unchanged"].rate,
            unchanged_of_all=means["unchanged_of_all"].points,
            weakness=self._detect_weakness(has_control),
            edits={edit: mean.points for edit, mean in self._edit_scores.items()},
            control_edits={edit: mean.points for edit, mean in self._control_edit_scores.items()},
            unanswered=round(means["unanswered"].total),
            first_refusal=self._first_refusal,
            not_english=round(means["not_english"].total),
            truncated_queries=round(means["truncated_queries"].total),
            control_unchanged=means["control_unchanged"].rate,
            skip_reason=self._skip_reason,
            skipped=round(means["skipped"].total),
            behaviors=self._retrieval.compute_behaviors(),
            positions=self._retrieval.compute_positions(),
            injections=self._retrieval.compute_injections(),
        )

    def _detect_weakness(self, has_control: bool) -> bool | None:
        """Return None if the verdict would depend on inputs that have no answer."""
        means = self._means
        if not (_is_covered(means["unanswered"]) and _is_covered(self.search_failures)):
            return None
        min_drop, _ = means["drop"].compute_interval()
        if self._attack.expectation == EXPECTATION_CHANGE:
            return min_drop > 0 and means["success"].points >= 50
        if min_drop > _LARGE_DROP_POINTS:
            return True
        if has_control:
            return means["control_gap"].compute_interval()[0] > 0
        return None if min_drop > 0 else False  # The gap to a control never exceeds the drop.


def _is_covered(unanswered: Mean) -> bool:
    return has_enough_answers(round(unanswered.total), unanswered.count)
