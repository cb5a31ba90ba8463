"""Describes the gate's result in sentences, for every output format."""

from collections.abc import Iterator

from askwhy_server.attack.scoring import STABILITY
from askwhy_server.audit.clustered_mean import MIN_CLUSTER_COUNT
from askwhy_server.audit.gate_policy import (
    COVERAGE_CHECK,
    FAILED,
    INCONCLUSIVE,
    MIN_SCORE_CHECK,
    PASSED,
    GateResult,
)
from askwhy_server.audit.regression_gate import (
    NEEDS_QUESTION_MEASURE,
    NO_VERDICT,
    ORIGINAL_MEASURE,
    Comparison,
)
from askwhy_server.audit.summary import Summary
from askwhy_server.datasets.metrics import get_metric_title
from askwhy_server.reporting.formatting import format_count, format_interval

HEADERS = "Score", "Before", "Now", "Change", "Gate"
_MAX_LISTED_CHECKS = 3


def format_gate_headline(summary: Summary, gate: GateResult) -> str:
    """Return the gate's outcome and its main reason, as one sentence."""
    comparison, metric = summary.comparison, get_metric_title(summary.metric)
    limit = f"a loss of more than {_format_points(gate.max_drop or 0)}"
    if gate.outcome == NO_VERDICT:
        reason = "too many answers are missing for a verdict"
    elif gate.checks.get(MIN_SCORE_CHECK) == FAILED:
        reason = f"its {metric} is below {gate.min_score:g}"
    elif not comparison:
        reason = f"its {metric} is at least {gate.min_score:g}"
    elif gate.outcome == FAILED:
        margin = f", by more than {_format_points(gate.max_drop)}" if gate.max_drop else ""
        reason = f"this model is worse than the earlier one{margin}"
    elif gate.outcome == INCONCLUSIVE:
        reason = f"{limit} cannot be ruled out"
    elif comparison.same_model and not comparison.changed_answers:
        reason = "this is the same model as the earlier one"
    elif gate.max_drop is not None:
        reason = f"{limit} is ruled out"
    elif comparison.verdict == "better":
        reason = "this model is better than the earlier one"
    else:
        reason = "no loss is certain, but none is ruled out"
    return f"{_format_outcome(gate)}: {reason}."


def format_gate_status(summary: Summary, reference: object) -> str:
    """Return the last line of the command's log. `reference` is the value of `--against`."""
    assert summary.gate
    gate, comparison = summary.gate, summary.comparison
    if comparison and gate.max_drop is None and gate.min_score is None:
        return f"{_format_outcome(gate)}: {comparison.verdict} against {reference}."
    return format_gate_headline(summary, gate)


def format_gate_details(summary: Summary, gate: GateResult) -> Iterator[str]:
    """Yield the checks that decided the outcome, and the limits of that decision."""
    if gate.outcome == PASSED:
        names = [name for name in gate.checks if name in {MIN_SCORE_CHECK, ORIGINAL_MEASURE}]
    else:
        names = [name for name, outcome in gate.checks.items() if outcome == gate.outcome]
    yield from (format_check(summary, gate, name) for name in names[:_MAX_LISTED_CHECKS])
    if others := names[_MAX_LISTED_CHECKS:]:
        yield f"The same outcome for {', '.join(others)}."
    if (comparison := summary.comparison) and gate.outcome in {PASSED, INCONCLUSIVE}:
        yield from _format_uncertainty(comparison, gate, summary.metric)


def format_check(summary: Summary, gate: GateResult, name: str) -> str:
    """Return the figures behind the check `name` of `gate`."""
    if name == COVERAGE_CHECK:
        if gate.checks[name] == PASSED:
            return "The model answered enough inputs."
        parts = ", ".join(summary.no_verdict) or "the comparison"
        return f"Too few answers for {parts}. Repeat the command of an audit that lacks answers."
    if name == MIN_SCORE_CHECK or not summary.comparison:
        note = f", with {summary.refused:,} unanswered counted as wrong" if summary.refused else ""
        metric = get_metric_title(summary.metric)
        return f"Its {metric} is {gate.score:.1f}{note}; --min-score is {gate.min_score:g}."
    measure, title = summary.comparison.measures[name], _format_measure(name, summary.metric)
    if gate.checks[name] == NO_VERDICT:
        return (
            f"Its {title} lacks answers on {format_count(measure.unanswered_before, 'question')} "
            f"in the earlier audit and {measure.unanswered_after:,} in this one."
        )
    return (
        f"Its {title} went from {measure.before:.1f} to {measure.after:.1f} on "
        f"{format_count(measure.count, 'question')} (change {format_interval(measure.interval)})."
    )


def list_measure_rows(summary: Summary) -> list[tuple[str, str, str, str, str]]:
    """Return each measure's name, both scores, the interval of their change, and its outcome."""
    if not (summary.comparison and summary.gate):
        return []
    rows: list[tuple[str, str, str, str, str]] = []
    for name, measure in summary.comparison.measures.items():
        cells = f"{measure.before:.1f}", f"{measure.after:.1f}", format_interval(measure.interval)
        if measure.verdict == NO_VERDICT:
            cells = "-", "-", "-"
        rows.append((name, *cells, summary.gate.checks[name]))
    return rows


def _format_uncertainty(
    comparison: Comparison, gate: GateResult, metric_name: str
) -> Iterator[str]:
    if gate.outcome == PASSED and comparison.same_model and not comparison.changed_answers:
        return
    if metric_name == STABILITY:
        answers = format_count(comparison.changed_answers, "answer")
        yield f"{answers} changed, and only gold answers can judge those."
    original = comparison.measures.get(ORIGINAL_MEASURE)
    if original and gate.max_drop is None and metric_name != STABILITY and original.max_loss:
        yield (
            f"Its {get_metric_title(metric_name)} may be up to {original.max_loss:.1f} points "
            "lower. With --max-drop, the gate passes only if a larger loss is ruled out."
        )
    if gate.more_questions:
        # Two significant digits, rounded up: the figure is an estimate from this sample.
        step = 10 ** max(0, len(str(gate.more_questions)) - 2)
        count = -(-gate.more_questions // step) * step
        yield (
            f"About {format_count(count, 'more question')} in both audits would settle it, "
            "if they behave like these."
        )
    elif gate.outcome == INCONCLUSIVE:
        yield "The observed change is so near --max-drop that no number of questions settles it."
    if original and original.contexts < min(original.count, MIN_CLUSTER_COUNT):
        contexts = format_count(original.contexts, "context")
        yield f"The questions share {contexts}, so the result holds for no other context."


def _format_measure(name: str, metric_name: str) -> str:
    metric = get_metric_title(metric_name)
    titles = {
        ORIGINAL_MEASURE: metric,
        NEEDS_QUESTION_MEASURE: "share of answers that need the question",
    }
    return titles.get(name, f"{metric} under {name}")


def _format_outcome(gate: GateResult) -> str:
    return f"The gate {gate.outcome if gate.outcome in {PASSED, FAILED} else 'did not pass'}"


def _format_points(points: float) -> str:
    return f"{points:g} point{'' if points == 1 else 's'}"
