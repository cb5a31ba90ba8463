"""Keeps the context's text and pixels out of cached explanations, and adds them to responses."""

import asyncio

from askwhy.v1.attribution_pb2 import Explanation
from askwhy.v1.types_pb2 import Context
from askwhy_server.context.base import TextContext
from askwhy_server.context.image import encode_jpeg, read_image
from askwhy_server.context.kinds import parse_context
from askwhy_server.context.tables import read_table

_PREVIEW_SIZE = 480


async def add_excluded_rows(explanation: Explanation, context: Context) -> None:
    """Fill `excluded_rows` of `explanation` without their cells, if `context` is a table."""
    if context.HasField("table"):
        for row in await asyncio.to_thread(lambda: read_table(context.table).excluded_rows):
            explanation.excluded_rows.add(reason=row.reason, row_index=row.row_index)


def clear_context_text(explanation: Explanation) -> None:
    """Reduce the sources and documents of `explanation` to their offsets and scores."""
    for source in explanation.sources:
        source.ClearField("text")
    for document in explanation.documents:
        document.ClearField("id")
        document.ClearField("title")


async def restore_context(explanation: Explanation, context: Context) -> None:
    """Fill the fields of a cached `explanation` that quote or show `context`."""
    if explanation.sources or explanation.documents or explanation.excluded_rows:
        await asyncio.to_thread(_restore_fields, explanation, context)


def _restore_fields(explanation: Explanation, context: Context) -> None:
    view, sources = parse_context(context), explanation.sources
    if sources and isinstance(view, TextContext):
        text = view.format_text()
        for source, (start, end) in zip(sources, view.locate_sources(sources), strict=True):
            source.text = text[start:end]
    for index, score in enumerate(explanation.documents):
        document = context.documents.items[index]
        score.id, score.title = document.id or str(index), document.title
    if context.HasField("table"):
        table = view.decode()
        explanation.columns.extend(table.columns if sources else ())
        removed_cells = (row.cells for row in table.removed_rows)
        for row in explanation.excluded_rows:
            is_kept = row.HasField("row_index")
            row.cells.extend(table.rows[row.row_index] if is_kept else next(removed_cells))
    if context.HasField("image"):
        explanation.image_preview = encode_jpeg(read_image(context.image), _PREVIEW_SIZE)
