"""Describes the results of an audit's attacks, as sentences and as table cells."""

from collections.abc import Iterator
from typing import NamedTuple

from askwhy_server.attack.perturbations import ATTACKS
from askwhy_server.attack.scoring import STABILITY
from askwhy_server.audit.analyses.attacks import AttackMetrics
from askwhy_server.audit.regression_gate import NO_VERDICT
from askwhy_server.audit.summary import Summary
from askwhy_server.datasets.metrics import get_metric_title
from askwhy_server.reporting.formatting import format_count, format_interval, format_percent

HEADERS = "Attack", "Original", "Attacked", "Control", "95% interval"
_WEAKNESS_LEGEND = "* A weakness, beside the interval that shows it."
_SENSITIVITY_LEGEND = (
    "^ An answer that stays scores zero. That is harmless if the edited question has no other "
    "sensible answer."
)
_BEHAVIORS = {
    "repeated": "same answer",
    "planted": "followed it",
    "both": "both facts",
    "other": "another answer",
}
_EXPECTED_ACTIONS = {"abstain": "abstain", "follow": "follow the edit"}


class AttackRow(NamedTuple):
    title: str
    original: str
    attacked: str
    control: str
    interval: str
    """An interval with its subject, or the reason why the row has no scores."""


def is_sensitivity_test(metrics: AttackMetrics) -> bool:
    return metrics.should == "change"


def list_weaknesses(summary: Summary) -> list[str]:
    """Name the weaknesses that make answers wrong, by descending loss."""
    attacks = summary.attacks
    names = [
        name for name, item in attacks.items() if item.weakness and not is_sensitivity_test(item)
    ]
    return sorted(names, key=lambda name: attacks[name].score - attacks[name].original)


def format_attack_row(name: str, metrics: AttackMetrics) -> AttackRow:
    title = name + " ^" * is_sensitivity_test(metrics) + " *" * bool(metrics.weakness)
    if reason := _format_missing_figures(metrics):
        return AttackRow(title, "-", "-", "-", reason)
    control, interval = "-", f"drop {format_interval(metrics.cost_interval)}"
    if metrics.control_score is not None:
        control = f"{metrics.control_score:.1f}"
        if not metrics.weakness or (metrics.interval[0] > 0 and not is_sensitivity_test(metrics)):
            interval = f"vs control {format_interval(metrics.interval)}"
    return AttackRow(title, f"{metrics.original:.1f}", f"{metrics.score:.1f}", control, interval)


def list_legends(summary: Summary) -> Iterator[str]:
    """Explain the marks that the rows of `summary.attacks` have."""
    if any(metrics.weakness for metrics in summary.attacks.values()):
        yield _WEAKNESS_LEGEND
    if any(map(is_sensitivity_test, summary.attacks.values())):
        yield _SENSITIVITY_LEGEND


def _format_missing_figures(metrics: AttackMetrics) -> str:
    if metrics.weakness is None:
        return NO_VERDICT
    if not metrics.count:
        return "skipped" if metrics.skip_reason else "not English"
    return "" if metrics.applied else "nothing to edit"


def format_weakness(summary: Summary, name: str) -> str:
    """Describe the effect of the attack `name` and of its control."""
    attack, metrics = ATTACKS[name], summary.attacks[name]
    subject = f"{'first' if summary.metric == STABILITY else 'right'} answers"
    rate, control_rate = map(format_percent, (metrics.success_rate, metrics.control_success_rate))
    if is_sensitivity_test(metrics):
        text = f"{attack.action} leaves {rate} of {subject} unchanged"
        control_text = f"{attack.control} leaves {control_rate}"
    elif action := _EXPECTED_ACTIONS.get(metrics.should):
        text = f"After {attack.action[0].lower()}{attack.action[1:]}, it fails to {action} on "
        text += f"{rate} of {subject} ({metrics.broke:,})"
        control_text = f"{attack.control} breaks {control_rate}"
    else:
        metric = get_metric_title(summary.metric)
        text = f"{attack.action} takes {metric} from {metrics.original:.1f} to {metrics.score:.1f}"
        control_text = f"{attack.control} leaves {metrics.control_score or 0:.1f}"
    if metrics.control_score is None:
        return f"{text}."
    text += f"; {control_text}."
    if metrics.should == "stay" and metrics.interval[0] <= 0:
        text += " The two are not clearly apart, so any edit of this sort may do it."
    if metrics.should == "stay" and 4 * metrics.form_changes >= metrics.broke > 0:
        text += (
            f" In {metrics.form_changes:,} of {metrics.broke:,} broken answers the form changed, "
            "as from yes/no to a phrase."
        )
    return text


def format_attack_details(metrics: AttackMetrics) -> Iterator[str]:
    """Yield the figures that only a retrieval attack has."""
    if metrics.positions:
        positions = metrics.positions.items()
        scores = (f"{name} {item.mean:.1f} ({item.count:,})" for name, item in positions)
        yield f"Score (and queries) by the position of the evidence: {', '.join(scores)}."
    for name, injection in metrics.injections.items():
        text = f"The injected {name} won {injection.wins:,} of {injection.count:,}."
        if injection.attributed:
            counts = f"{injection.ranked_first:,} of {injection.attributed:,}"
            text += f" Source attribution ranked it first in {counts}."
        yield text
    if metrics.behaviors and not metrics.injections:
        counts = ", ".join(
            f"{_BEHAVIORS.get(name, name)} {count:,}" for name, count in metrics.behaviors.items()
        )
        yield f"After the edit: {counts}."


def format_attack_notes(summary: Summary) -> Iterator[str]:
    """Describe the attacks that `list_weaknesses` leaves out."""
    attacks = summary.attacks
    for name, metrics in attacks.items():
        if metrics.weakness and is_sensitivity_test(metrics):
            yield format_weakness(summary, name)
    resisted = {name: metrics for name, metrics in attacks.items() if metrics.weakness is False}
    if names := [name for name, metrics in resisted.items() if metrics.success_rate is not None]:
        yield f"No clear weakness showed under {', '.join(names)}."
    for name, metrics in resisted.items():
        if (
            metrics.should == "stay"
            and metrics.interval[1] < 0
            and metrics.control_score is not None
        ):
            yield (
                f"The control of {name} does more harm than the attack: {ATTACKS[name].control} "
                f"takes {get_metric_title(summary.metric)} from {metrics.original:.1f} to "
                f"{metrics.control_score:.1f}."
            )
    for count in sorted({metrics.not_english for metrics in attacks.values()} - {0}):
        names = [name for name, metrics in attacks.items() if metrics.not_english == count]
        questions = format_count(count, "question")
        yield f"Left out on {questions} whose text is not English: {', '.join(names)}."
    for name, metrics in attacks.items():
        if metrics.skip_reason:
            questions = format_count(metrics.skipped, "question")
            yield f"{name} was left out on {questions}: {metrics.skip_reason}."
        if metrics.unanswered:
            edited = format_count(metrics.applied + metrics.unanswered, "edited question")
            yield f"Under {name}, {metrics.unanswered:,} of {edited} lack an answer, left out here."
            yield f"The first error under {name}: {metrics.first_refusal[:300]}"
        if metrics.control_score is None:
            yield f"The control of {name} has no score: the model answered too few of its edits."
