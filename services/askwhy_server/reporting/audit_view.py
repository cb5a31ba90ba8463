"""Renders the results of an audit or an evaluation for the terminal."""

from collections.abc import Iterable, Iterator, Sequence

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from askwhy_server.audit.evaluation import Evaluation
from askwhy_server.audit.summary import Summary
from askwhy_server.datasets.metrics import get_metric_title
from askwhy_server.reporting import advice, attack_findings, findings, gate_findings
from askwhy_server.reporting.formatting import escape_text


def render_audit_summary(summary: Summary) -> RenderableType:
    """Render the decision, the worst failures, the advice, the tables and the notes, in order."""
    return Group(*_render_sections(summary))


def _render_sections(summary: Summary) -> Iterator[RenderableType]:
    yield Text(findings.format_headline(summary), "bold")
    sentences = [*findings.format_findings(summary), *findings.format_warnings(summary)]
    yield _render_grid(("-", sentence) for sentence in sentences)
    if summary.worst_failures:
        yield from ("", Text("Worst failures", "bold"))
    for failure in summary.worst_failures:
        title = f"{advice.format_failure_title(failure)} ({advice.shorten_text(failure.id)})"
        yield escape_text(title, "red")
        yield _render_grid(
            (f"  {label}", text) for label, text in advice.list_failure_fields(failure)
        )
    if items := [("-", f"{problem}. {remedy}") for problem, remedy in advice.list_advice(summary)]:
        yield from ("", Text("What to do", "bold"), _render_grid(items))
    if rows := gate_findings.list_measure_rows(summary):
        yield from ("", _render_table(gate_findings.HEADERS, rows))
    attack_rows = [attack_findings.format_attack_row(*item) for item in summary.attacks.items()]
    yield from ("", _render_table(attack_findings.HEADERS, attack_rows))
    yield from (Text(line, "dim") for line in attack_findings.list_legends(summary))
    if notes := [("-", sentence) for sentence in findings.format_notes(summary)]:
        yield from ("", Text("Notes", "bold"), _render_grid(notes))


def _render_grid(rows: Iterable[tuple[str, str]]) -> Table:
    """Render a label and untrusted text in each row."""
    grid = Table.grid(Column(no_wrap=True), Column(overflow="fold"), padding=(0, 1))
    for label, text in rows:
        grid.add_row(label, escape_text(text))
    return grid


def _render_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    columns = (Column(header, justify="right") for header in headers[1:])
    name_column = Column(headers[0], no_wrap=True)
    table = Table(name_column, *columns, box=None, pad_edge=False, collapse_padding=True)
    for row in rows:
        table.add_row(*row, style="red" if row[0].endswith("*") or row[-1] == "failed" else "")
    return table


def format_evaluation(evaluation: Evaluation) -> str:
    """Format the scores and counts of `evaluation` as one line."""
    metric = get_metric_title(evaluation.metric)
    line = f"{metric[0].upper()}{metric[1:]} {evaluation.score:.1f}"
    if evaluation.exact_match is not None:
        line += f", exact match {evaluation.exact_match:.1f}"
    line += f" on {evaluation.count:,} questions"
    if evaluation.refused:
        line += f"; {evaluation.refused:,} refused, and counted as wrong"
    if evaluation.failed:
        line += f"; {evaluation.failed:,} more left out, because the model failed on them"
    if evaluation.truncated:
        line += f"; {evaluation.truncated:,} cut off at the token limit (--max-answer-tokens)"
    return line + (f"; {evaluation.skipped:,} rows skipped" if evaluation.skipped else "")
