"""Renders ranked documents, sentences, rows and regions for the terminal."""

from collections.abc import Sequence
from itertools import groupby

from rich.console import RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from askwhy import sources
from askwhy.colors import get_color
from askwhy.formatting import format_context_comparison, shorten_text
from askwhy.sources import RankedScore
from askwhy.v1.attribution_pb2 import Explanation
from askwhy.v1.types_pb2 import Document
from askwhy_server.reporting.formatting import (
    create_table,
    escape_text,
    format_bar,
    render_marked_text,
)

_BAR_WIDTH = 12
_MAX_SOURCE_CHARACTERS, _MAX_LABEL_CHARACTERS = 400, 80


def render_sources(explanation: Explanation, documents: Sequence[Document]) -> list[RenderableType]:
    """Render the context's scores and deletion tests. Return an empty list if there are none."""
    if not explanation.sources:
        return []
    parts: list[RenderableType] = []
    noun = sources.get_source_noun(explanation)
    if explanation.documents and noun != "document":
        parts += [Text("Documents", "bold"), *_render_documents(explanation, documents), ""]
    parts.append(Text(f"{noun.title()}s", "bold"))
    if noun == "region":
        parts.append(_render_heat_map(explanation))
    else:
        parts += _render_top_sources(explanation, documents, noun)
    parts += [Padding.indent(Text(sources.get_score_legend(explanation), "dim"), 2), ""]
    if rows := sources.format_source_deletions(explanation):
        headers = f"Deleted {noun}s", "Probability", "Answer"
        parts += [create_table(headers, rows), ""]
    if comparison := format_context_comparison(explanation):
        parts.append(escape_text(comparison))
        parts += [""] if explanation.words else []
    return parts


def _render_documents(
    explanation: Explanation, documents: Sequence[Document]
) -> list[RenderableType]:
    ranking = sources.rank_documents(explanation)
    rows = [
        (entry, escape_text(_format_label(documents, entry.index)))
        for entry in ranking
        if entry.is_listed
    ]
    return _render_ranking(rows, sources.format_unlisted(ranking, "document"), show_ranks=False)


def _format_label(documents: Sequence[Document], index: int) -> str:
    return shorten_text(sources.format_document_label(documents, index), _MAX_LABEL_CHARACTERS)


def _render_top_sources(
    explanation: Explanation, documents: Sequence[Document], noun: str
) -> list[RenderableType]:
    ranking, rows = sources.rank_sources(explanation), []
    for entry in (entry for entry in ranking if entry.is_listed):
        source = explanation.sources[entry.index]
        text = shorten_text(source.text, _MAX_SOURCE_CHARACTERS)
        parts = sources.split_at_answer(explanation, source.document_index, text, source.start)
        line = render_marked_text(*parts)
        if location := sources.format_source_location(source, documents):
            line.append(escape_text(f"  ({shorten_text(location, _MAX_LABEL_CHARACTERS)})", "dim"))
        rows.append((entry, line))
    return _render_ranking(rows, sources.format_unlisted(ranking, noun), show_ranks=True)


def _render_ranking(
    rows: Sequence[tuple[RankedScore, Text]], footer: str, show_ranks: bool
) -> list[RenderableType]:
    table = Table(
        Column(no_wrap=True, min_width=2),
        Column(no_wrap=True, justify="right", min_width=6),
        Column(no_wrap=True, width=_BAR_WIDTH),
        Column(overflow="fold"),
        box=None,
        show_header=False,
        padding=(0, 0, 0, 2),
    )
    for entry, text in rows:
        color = get_color(entry.normalized_score)
        table.add_row(
            f"#{entry.rank}" if show_ranks else "",
            Text(sources.format_nats(entry.score), color),
            Text(format_bar(entry.normalized_score, _BAR_WIDTH), color),
            text,
        )
    return [table, Padding.indent(Text(f"{footer}.", "dim"), 2)] if footer else [table]


def _render_heat_map(explanation: Explanation) -> Padding:
    """Render each region's score at its position in the image, with pixel ranges as headers."""
    entries = sorted(sources.rank_sources(explanation), key=lambda entry: entry.index)
    table = Table("", box=None, padding=(0, 0, 0, 1), header_style="dim")
    for _, group in groupby(entries, lambda entry: explanation.sources[entry.index].box.top):
        row = list(group)
        boxes = [explanation.sources[entry.index].box for entry in row]
        for box in [] if table.rows else boxes:
            table.add_column(f"x {box.left}-{box.right}", justify="right")
        table.add_row(Text(f"y {boxes[0].top}-{boxes[0].bottom}", "dim"), *map(_render_cell, row))
    return Padding.indent(table, 1)


def _render_cell(entry: RankedScore) -> Text:
    score, color = sources.format_nats(entry.score), get_color(entry.normalized_score)
    if entry.is_listed:
        return Text(f" #{entry.rank} {score}", f"bold #ffffff on {color}")
    return Text(score, color)
