"""Describes an audit's findings in sentences, for the terminal and the HTML page."""

from collections.abc import Iterator

from askwhy_server.attack.scoring import STABILITY
from askwhy_server.audit.analyses.attention import ATTENTION, ATTRIBUTION, AttentionMetrics
from askwhy_server.audit.analyses.overstability import OverstabilityMetrics
from askwhy_server.audit.analyses.programs import ProgramMetrics
from askwhy_server.audit.regression_gate import ORIGINAL_MEASURE
from askwhy_server.audit.statistics import Estimate
from askwhy_server.audit.summary import Summary
from askwhy_server.datasets.metrics import get_metric_title
from askwhy_server.reporting import attack_findings, gate_findings
from askwhy_server.reporting.formatting import format_count, format_percent

_MIN_SAMPLE_SIZE = 50
_SMALL_VOCABULARY_SIZE = 10


def format_estimate(estimate: Estimate | None, divisor: int = 1, decimals: int = 1) -> str:
    """Format `estimate` as "mean (low to high)" after dividing by `divisor`, or None as "-"."""
    if estimate is None:
        return "-"
    values = estimate.mean, *estimate.interval
    return "{} ({} to {})".format(*(f"{value / divisor:.{decimals}f}" for value in values))


def format_correlation(estimate: Estimate | None) -> str:
    return format_estimate(estimate, divisor=100, decimals=2)


def format_headline(summary: Summary) -> str:
    """Return the gate's result, or else how many answers are wrong or break, as one sentence."""
    if summary.gate:
        return gate_findings.format_gate_headline(summary, summary.gate)
    if summary.no_verdict:
        titles = {ORIGINAL_MEASURE: "the original score"}
        names = ", ".join(titles.get(name, name) for name in summary.no_verdict)
        return f"No verdict: the model answered too few inputs for {names}."
    return _format_results(summary)


def _format_results(summary: Summary) -> str:
    attacks = summary.attacks.values()
    if count := len(attack_findings.list_weaknesses(summary)):
        text = f"{format_count(count, 'attack')} found a weakness"
    elif not any(metrics.count for metrics in attacks):
        text = "no attack applies to this model and language"
    elif all(metrics.success_rate is None for metrics in attacks):
        text = "no attack had a right answer to edit"
    elif any(item.broke and not attack_findings.is_sensitivity_test(item) for item in attacks):
        text = "attacks broke too few answers to show a weakness"
    else:
        text = "no attack broke an answer"
    if summary.metric == STABILITY:
        return f"{text[0].upper()}{text[1:]}."
    subject = f"{summary.wrong:,} of {format_count(summary.count, 'answer')}"
    return f"{subject} {'is' if summary.wrong == 1 else 'are'} wrong, and {text}."


def format_findings(summary: Summary) -> Iterator[str]:
    """Yield what bears on the reader's decision: the gate, the score and the weaknesses."""
    if summary.gate:
        yield from gate_findings.format_gate_details(summary, summary.gate)
        if not summary.no_verdict:
            yield _format_results(summary)
    metric, questions = get_metric_title(summary.metric), format_count(summary.count, "question")
    if summary.metric == STABILITY:
        yield (
            f"The {questions} have no gold answers, so this audit measures stability: "
            "how well the model agrees with its own first answer, which may be wrong."
        )
    elif not summary.gate:
        yield f"Its {metric} on {questions} is {summary.original:.1f}."
    if (diagnosis := summary.diagnosis) and diagnosis.unanswerable:
        correct_count = diagnosis.answerable - sum(diagnosis.causes.values())
        abstention_count = diagnosis.unanswerable - diagnosis.unanswerable_answered
        yield (
            f"It is right on {correct_count:,} of "
            f"{format_count(diagnosis.answerable, 'answerable question')}, and abstains on "
            f"{abstention_count:,} of {diagnosis.unanswerable:,} unanswerable."
        )
    for name in attack_findings.list_weaknesses(summary):
        yield attack_findings.format_weakness(summary, name)


def format_notes(summary: Summary) -> Iterator[str]:
    """Yield the observations that need not mean a wrong answer."""
    yield from attack_findings.format_attack_notes(summary)
    if (curve := summary.overstability) and curve.original and curve.has_verdict:
        conclusion = "This model ignores most of the question. " * bool(curve.overstable_at)
        yield conclusion + _format_overstability(curve, get_metric_title(summary.metric))
    if summary.same_as_baseline >= 25:
        yield (
            f"It gives {summary.same_as_baseline:.0f}% of its answers with the question blanked "
            "out too; word scores mean little there."
        )
    if summary.programs:
        yield _format_programs(summary.programs)
    if summary.attention:
        yield from _format_attention(summary.attention)
    if summary.diagnosis and (count := summary.diagnosis.unattributed):
        answers = format_count(count, "wrong answer")
        yield f"Without source scores, word overlap located the source of {answers}."
    if summary.unconverged:
        yield f"{format_count(summary.unconverged, 'explanation')} did not converge."


def _format_overstability(overstability: OverstabilityMetrics, metric: str) -> str:
    size = overstability.overstable_at
    point = overstability.find_point(_SMALL_VOCABULARY_SIZE if size is None else size)
    result = f"it keeps {format_percent(point.relative)} of its {metric}"
    result = "it often gives no answer" if point.relative is None else result
    if not point.words:
        return f"With an empty question, {result}."
    top_words = ", ".join(f"“{word}”" for word in overstability.ranking[: min(point.words, 5)])
    words = f"{format_count(point.words, 'word')} ({top_words}{', …' if point.words > 5 else ''})"
    empty_score = overstability.curve[0].relative
    empty = "it gives no answer" if empty_score is None else format_percent(empty_score)
    return f"With every question cut down to {words}, {result}; with no words at all, {empty}."


def _format_programs(programs: ProgramMetrics) -> str:
    rate = format_percent(programs.same_as_baseline)
    text = f"It chooses {rate} of its operators with the question blanked out too."
    if defaults := programs.default_programs:
        tables = format_count(sum(program.tables for program in defaults), "table")
        operators = ", ".join(defaults[0].operators)
        text += f" With no question, it runs “{operators}” on {defaults[0].tables:,} of {tables}."
    return text


def _format_attention(metrics: AttentionMetrics) -> Iterator[str]:
    if correlation := metrics.with_answer.correlation:
        yield (
            "Its word attention and the answer's attribution have a rank correlation of "
            f"{format_correlation(correlation)}."
        )
    attention_effect = metrics.forecasts[ATTENTION].top_word_effect
    attribution_effect = metrics.forecasts[ATTRIBUTION].top_word_effect
    if attention_effect and attribution_effect:
        conclusion = {
            ATTRIBUTION: "Attribution foretells what deleting a word does better than attention",
            ATTENTION: "Attention foretells what deleting a word does better than attribution",
        }.get(metrics.better, "Neither clearly foretells better what deleting a word does")
        yield (
            f"{conclusion}. Deleting the most attributed word moves the answer's probability by "
            f"{attribution_effect.mean:.0f} points, and the most attended word by "
            f"{attention_effect.mean:.0f}."
        )


def format_warnings(summary: Summary) -> Iterator[str]:
    """Yield the limits of the audit's figures."""
    yield from summary.notes
    if summary.scored_count < _MIN_SAMPLE_SIZE:
        questions = format_count(summary.scored_count, "question")
        yield f"Attacks were scored on only {questions}, so only a large effect can show."
    if summary.skipped:
        yield f"{format_count(summary.skipped, 'row')} of the data could not be used."
    if count := summary.refused - summary.failed:
        yield f"The model refused {format_count(count, 'question')}, left out here."
    if summary.failed:
        yield f"The model failed on {format_count(summary.failed, 'question')}, left out here."
    edit_count = sum(metrics.truncated_queries for metrics in summary.attacks.values())
    if summary.truncated or edit_count:
        yield (
            f"{format_count(summary.truncated, 'original answer')} and "
            f"{format_count(edit_count, 'answer')} to edits were cut off at the token limit, and "
            "scored as they stand; raise --max-answer-tokens."
        )
