"""Renders an explanation for the terminal. Signs and bars keep it readable without color."""

from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from askwhy import formatting
from askwhy.colors import split_question
from askwhy.sources import format_document_label
from askwhy.v1.attribution_pb2 import Explanation
from askwhy.v1.types_pb2 import Context, Document
from askwhy_server.reporting.formatting import (
    create_table,
    escape_text,
    format_bar,
    render_marked_text,
)
from askwhy_server.reporting.layout_view import render_layout
from askwhy_server.reporting.program_view import render_program
from askwhy_server.reporting.source_view import render_sources

_MAX_BAR_WIDTH = 24


def render_explanation(explanation: Explanation, context: Context) -> RenderableType:
    """Render the scores and steps of `explanation`. Attention maps overlay `context`'s image."""
    probability = formatting.format_probability(explanation.probability)
    subject = f" of «{explanation.focus}»:" if explanation.focus else ""
    suffix = (
        f"  (probability{subject} {probability})" if explanation.HasField("probability") else ""
    )
    documents = context.documents.items
    return Group(
        *(Text(line, "bold") for line in formatting.get_warnings(explanation)),
        render_question_and_answer(explanation, suffix, documents),
        "",
        *render_sources(explanation, documents),
        *_render_question_scores(explanation, context),
    )


def render_question_and_answer(
    explanation: Explanation, suffix: str = "", documents: Sequence[Document] = ()
) -> Group:
    """Render the question, the answer followed by `suffix`, and the answer's document or rows."""
    question = Text("Question  ")
    for token in split_question(explanation.question, explanation):
        question.append(escape_text(token.leading_text))
        question.append(escape_text(token.text, f"bold {token.color}"))
    if not explanation.words:
        question.append(escape_text(explanation.question))
    answer = render_marked_text(*formatting.split_at_focus(explanation), style="bold")
    lines = [question, Text.assemble("Answer    ", answer, escape_text(suffix))]
    if documents and explanation.HasField("document_index"):
        label = format_document_label(documents, explanation.document_index)
        lines.append(escape_text(f"Found in  {label}"))
    return Group(*lines, *map(escape_text, formatting.format_excluded_rows(explanation)))


def _render_question_scores(explanation: Explanation, context: Context) -> list[RenderableType]:
    if not (tokens := split_question(explanation.question, explanation)):
        return []
    columns = Column(overflow="fold"), Column(justify="right")
    table = Table(*columns, box=None, show_header=False, padding=(0, 0, 0, 2))
    for token in tokens:
        bar = format_bar(token.normalized_score, _MAX_BAR_WIDTH)
        cells = token.text, formatting.format_share(token.share), bar
        table.add_row(*map(escape_text, cells), style=token.color)
    deletions: list[RenderableType] = []
    if rows := formatting.format_word_deletions(explanation):
        deletions += [create_table(("Deleted word", "Share", "Probability", "Answer"), rows), ""]
    return [
        Text.assemble(("Question words", "bold"), (", by share of the question's effect", "dim")),
        table,
        *(escape_text(line, "dim") for line in formatting.format_marker_legend(explanation)),
        "",
        *render_program(explanation),
        *render_layout(explanation, context),
        *deletions,
        escape_text(formatting.format_baseline(explanation)),
        Text(formatting.format_convergence(explanation), "dim"),
    ]
