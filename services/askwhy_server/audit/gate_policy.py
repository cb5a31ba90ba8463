"""Decides whether an audit passes the gate, from its comparison and its original score."""

from typing import Final, Literal

from msgspec import Struct

from askwhy.errors import InvalidInput
from askwhy_server.audit.regression_gate import NO_VERDICT, Comparison, MeasureDifference
from askwhy_server.audit.statistics import Interval

PASSED: Final = "passed"
FAILED: Final = "failed"
INCONCLUSIVE: Final = "inconclusive"
Outcome = Literal["passed", "failed", "inconclusive", "no verdict"]
MIN_SCORE_CHECK, COVERAGE_CHECK = "min-score", "coverage"
_OUTCOME_PRECEDENCE: tuple[Outcome, ...] = (FAILED, NO_VERDICT, INCONCLUSIVE, PASSED)
_ROUNDING_TOLERANCE = 1e-9


class GateResult(Struct, frozen=True):
    """The `gate` object of `summary.json`. Only the outcome "passed" passes."""

    outcome: Outcome
    checks: dict[str, Outcome]
    """By measure of the comparison, and for `MIN_SCORE_CHECK` and `COVERAGE_CHECK`."""
    max_drop: float | None
    min_score: float | None
    score: float
    """The original score, with each question that has no answer counted as 0."""
    more_questions: int | None
    """The additional shared questions that would probably settle an inconclusive comparison."""


class GatePolicy(Struct, frozen=True):
    """Both limits are in points of the metric. None disables a limit."""

    max_drop: float | None = None
    min_score: float | None = None

    def check_arguments(self, has_reference: bool, is_labeled: bool) -> None:
        """Raise `InvalidInput` if a limit is out of range, or could never fail this audit."""
        for option, value in {"--max-drop": self.max_drop, "--min-score": self.min_score}.items():
            if value is None:
                continue
            if isinstance(value, bool) or not (
                isinstance(value, int | float) and 0 <= value <= 100
            ):
                raise InvalidInput(f"{option} is {value!r}; expected points from 0 to 100")
            if not is_labeled:
                raise InvalidInput(f"{option} needs gold answers; add the column 'answers'")
        if self.max_drop is not None and not has_reference:
            raise InvalidInput("--max-drop needs --against, the audit to compare with")

    def evaluate_audit(
        self, comparison: Comparison | None, score_bounds: Interval, is_covered: bool
    ) -> GateResult | None:
        """Apply the policy. Return None if there is neither a `comparison` nor a `min_score`.

        `score_bounds` is the original score with every failed question wrong, and with every one
        correct. `is_covered` is False if a part of the audit has too few answers.
        """
        checks: dict[str, Outcome] = {}
        if self.min_score is not None:
            low, high = (score + _ROUNDING_TOLERANCE >= self.min_score for score in score_bounds)
            checks[MIN_SCORE_CHECK] = PASSED if low else NO_VERDICT if high else FAILED
        elif not comparison:
            return None
        more_questions = None
        if comparison:
            is_identical = comparison.same_model and not comparison.changed_answers
            for name, measure in comparison.measures.items():
                checks[name] = self._check_measure(measure, is_identical)
            is_covered = is_covered and comparison.verdict != NO_VERDICT
            more_questions = self._count_more_questions(comparison, checks)
        checks[COVERAGE_CHECK] = PASSED if is_covered else NO_VERDICT
        outcome = min(checks.values(), key=_OUTCOME_PRECEDENCE.index)
        if outcome in {FAILED, NO_VERDICT}:
            more_questions = None
        limits = self.max_drop, self.min_score
        return GateResult(outcome, checks, *limits, score_bounds[0], more_questions)

    def _check_measure(self, measure: MeasureDifference, is_identical: bool) -> Outcome:
        if measure.verdict == NO_VERDICT:
            return NO_VERDICT
        if self.max_drop is None:
            return FAILED if measure.verdict == "worse" else PASSED
        low, high = measure.interval
        has_observed_drop = measure.before - measure.after > self.max_drop + _ROUNDING_TOLERANCE
        if measure.max_loss <= self.max_drop or (is_identical and not has_observed_drop):
            return PASSED
        if high < -self.max_drop:
            return FAILED
        return NO_VERDICT if low >= -self.max_drop else INCONCLUSIVE

    def _count_more_questions(
        self, comparison: Comparison, checks: dict[str, Outcome]
    ) -> int | None:
        """One measure can fail the gate, but every measure must pass it."""
        if self.max_drop is None:
            is_open = comparison.verdict == INCONCLUSIVE and not comparison.same_model
            counts = (measure.more_questions for measure in comparison.measures.values())
            return min(filter(None, counts), default=None) if is_open else None
        measures = [
            measure for name, measure in comparison.measures.items() if checks[name] == INCONCLUSIVE
        ]
        failing = [item for item in measures if item.before - item.after > self.max_drop]
        if failing_counts := [item.more_questions for item in failing if item.more_questions]:
            return min(failing_counts)
        passing_counts = [item.more_questions or 0 for item in measures]
        return max(passing_counts) if passing_counts and all(passing_counts) else None
