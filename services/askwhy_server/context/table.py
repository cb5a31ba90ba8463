"""A table as a context."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, pairwise

from askwhy import limits
from askwhy.v1.types_pb2 import CONTEXT_KIND_TABLE, Context, Documents, Source
from askwhy_server.context.base import TextContext
from askwhy_server.context.tables import ParsedTable, read_table


class TableContext(TextContext[ParsedTable]):
    kind, name, default_metric = CONTEXT_KIND_TABLE, "table", "accuracy"

    def serialize_content(self) -> tuple[str | None, bytes]:
        table = self.message.table
        encoding: str | None = table.WhichOneof("source")
        if table.HasField("aggregate_rows"):
            encoding = f"{encoding} {list(table.aggregate_rows.indices)}"
        return encoding, table.file or table.csv.encode()

    def check_content(self) -> None:
        limits.check_table(self.message.table)

    def decode(self) -> ParsedTable:
        return self._table

    def format_text(self) -> str:
        return "\n".join(self._lines)

    def list_sources(self) -> list[Source]:
        return [Source(row_index=index, text=line) for index, line in enumerate(self._lines[1:])]

    def locate_sources(self, sources: Sequence[Source]) -> list[tuple[int, int]]:
        starts = accumulate((len(line) + 1 for line in self._lines), initial=0)
        spans = dict(enumerate(((start, end - 1) for start, end in pairwise(starts)), -1))
        return [spans.get(source.row_index, (0, 0)) for source in sources]

    def delete_sources(
        self, sources: Sequence[Source], deleted: Collection[int]
    ) -> tuple[Context, list[Source]]:
        """A total stays an aggregate, although the remaining rows no longer add up to it."""
        kept = [index for index in range(len(self._table.rows)) if index not in deleted]
        rows = [self._table.rows[index] for index in kept]
        table = replace(self._table, rows=rows).to_message()
        aggregates = {r.row_index for r in self._table.excluded_rows if r.reason == "aggregate"}
        table.aggregate_rows.SetInParent()
        table.aggregate_rows.indices.extend(n for n, old in enumerate(kept) if old in aggregates)
        content = Context(table=table) if rows else Context(documents=Documents())
        return self.replace_content(content), [Source(row_index=i) for i in range(len(rows))]

    @cached_property
    def _table(self) -> ParsedTable:
        return read_table(self.message.table)

    @cached_property
    def _lines(self) -> list[str]:
        rows = self._table.columns, *self._table.rows
        return [" | ".join(map(_escape_cell, row)) for row in rows]


def _escape_cell(cell: str) -> str:
    """Escape `|` and line breaks, which would otherwise start another cell or row."""
    lines = (" ".join(line.split()) for line in cell.strip().splitlines())
    return "\\n".join(lines).replace("|", "\\|")
