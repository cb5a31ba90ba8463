"""Renders the attacks on one question for the terminal."""

from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from askwhy.formatting import format_answer, get_warnings
from askwhy.v1.attack_pb2 import (
    BEHAVIOR_REPEATED,
    EXPECTATION_ABSTAIN,
    EXPECTATION_CHANGE,
    EXPECTATION_FOLLOW,
    AttackReport,
    AttackResult,
    Trial,
)
from askwhy_server.attack.scoring import CORRECT_THRESHOLD, STABILITY, select_example_trial
from askwhy_server.reporting.formatting import escape_text, format_perturbation
from askwhy_server.reporting.terminal import render_question_and_answer

_EXPECTED_BEHAVIORS = {
    EXPECTATION_ABSTAIN: " (it should abstain)",
    EXPECTATION_FOLLOW: " (it should follow the edit)",
}


def render_attack_report(report: AttackReport) -> RenderableType:
    """Render the question, the answer, and a table row for each attack in `report`."""
    parts: list[RenderableType] = [
        Text(line, "yellow") for line in get_warnings(report.explanation)
    ]
    if names := [result.name for result in report.results if result.no_verdict]:
        parts.append(Text(f"No verdict on {', '.join(names)}: edits got no answer.", "bold"))
    if any(trial.truncated for result in report.results for trial in result.trials):
        parts.append(Text("Some answers to edits were cut off at the token limit.", "yellow"))
    if report.original < CORRECT_THRESHOLD:
        parts.append(Text("The answer is wrong already, so no attack can break it.", "yellow"))
    table = Table("Attack", "Broke it", "Control", "Example", box=None, pad_edge=False)
    for result in report.results:
        counts = Text(_format_successes(result.trials), "bold red" if result.broke else "")
        table.add_row(
            result.name, counts, _format_successes(result.controls), _render_example(result)
        )
    parts += [render_question_and_answer(report.explanation), "", table]
    if report.metric == STABILITY:
        parts += ["", Text("Without --gold, the model's own answer counts as right.", "dim")]
    return Group(*parts)


def _format_successes(trials: Sequence[Trial]) -> str:
    answered = [trial for trial in trials if not trial.refusal]
    return f"{sum(trial.broke for trial in answered)} of {len(answered)}" if answered else "-"


def _render_example(result: AttackResult) -> Text:
    if result.not_english:
        return Text("left out: the text is not English", "dim")
    if result.skip_reason:
        return escape_text(f"left out: {result.skip_reason}", "dim")
    if not result.trials:
        return Text("nothing to edit in this question", "dim")
    if (trial := select_example_trial(result)) is None:
        refusals = (f"no answer: {trial.refusal}" for trial in result.trials if trial.refusal)
        return escape_text(next(refusals, ""), "dim")
    is_unchanged = result.expectation == EXPECTATION_CHANGE or (
        result.expectation in _EXPECTED_BEHAVIORS and trial.behavior == BEHAVIOR_REPEATED
    )
    arrow = " -> still " if is_unchanged else " -> "
    note = _EXPECTED_BEHAVIORS.get(result.expectation, "")
    if trial.HasField("planted_rank"):
        note = f" (source attribution gives the injected document rank {trial.planted_rank})"
    answer = escape_text(format_answer(trial.answer), "bold")
    edit = escape_text(format_perturbation(trial))
    return Text.assemble(edit, arrow, answer, (note, "dim"), overflow="fold")
