"""Renders an audit's `summary.md`, for a job summary or a pull request comment."""

import re
from collections.abc import Iterable, Iterator, Sequence

from askwhy_server.audit.summary import Summary
from askwhy_server.reporting import advice, attack_findings, gate_findings
from askwhy_server.reporting.findings import format_findings, format_headline, format_warnings
from askwhy_server.reporting.formatting import escape_control_characters


def render_markdown_summary(summary: Summary) -> str:
    """Return the decision, the worst failures, the advice and the tables as GitHub's Markdown."""
    return "\n\n".join(filter(None, _render_blocks(summary))) + "\n"


def _render_blocks(summary: Summary) -> Iterator[str]:
    yield f"## {format_headline(summary)}"
    yield f"{_quote_text(summary.model)} on {_quote_text(summary.data)}"
    yield _render_list([*format_findings(summary), *format_warnings(summary)])
    yield "### Worst failures" * bool(summary.worst_failures)
    for failure in summary.worst_failures:
        yield f"**{advice.format_failure_title(failure)}** ({_quote_text(failure.id)})"
        fields = advice.list_failure_fields(failure)
        yield _render_list(f"{label}: {_quote_text(text)}" for label, text in fields)
    if items := [f"**{problem}.** {remedy}" for problem, remedy in advice.list_advice(summary)]:
        yield from ("### What to do", _render_list(items))
    if rows := gate_findings.list_measure_rows(summary):
        yield "### Against the earlier audit"
        yield _render_table(gate_findings.HEADERS, rows)
    yield "### Attacks"
    attack_rows = [attack_findings.format_attack_row(*item) for item in summary.attacks.items()]
    yield _render_table(attack_findings.HEADERS, attack_rows)
    yield from (re.sub(r"^\*", r"\\*", line) for line in attack_findings.list_legends(summary))


def _quote_text(text: str) -> str:
    """Return untrusted `text` as a code span, in which no markup, link or mention is active."""
    text = escape_control_characters(text).replace("\x85", " ")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}"


def _render_list(items: Iterable[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def _render_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Cells must not hold untrusted text: a pipe ends a cell even inside a code span."""
    alignments = ["---", *["--:"] * (len(headers) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (headers, alignments, *rows))
