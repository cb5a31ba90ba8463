"""Reads the rows of a CSV, TSV or XLSX data file as records."""

from collections.abc import Iterator

from askwhy.errors import InvalidInput
from askwhy_server.context.tables.header import is_repeated_header
from askwhy_server.context.tables.rows import HEADER_SEARCH_ROWS, SheetLimits
from askwhy_server.context.tables.sheet import read_sheet
from askwhy_server.datasets.builder import MAX_ROWS
from askwhy_server.datasets.columns import (
    FIELD_BY_ALIAS,
    create_missing_field_error,
    find_fields,
    is_header,
    normalize_name,
)


def parse_sheet_records(data: bytes, max_bytes: int) -> Iterator[tuple[int, object]]:
    """Yield (line number, cells by column name or InvalidInput) for each row below the header."""
    limits = SheetLimits(rows=MAX_ROWS, columns=1_000, cells=20_000_000, unpacked_bytes=max_bytes)
    if not (rows := read_sheet(data, limits, is_header)):
        return
    top_rows = rows[:HEADER_SEARCH_ROWS]
    header = next((row for row in top_rows if is_header(row.cells)), None)
    if header is None:
        best_row = max(top_rows, key=lambda row: (len(find_fields(row.cells)), len(row.cells) > 1))
        raise create_missing_field_error("column", best_row.cells)
    names = [normalize_name(cell) for cell in header.cells]
    for name in FIELD_BY_ALIAS:
        if names.count(name) > 1:
            raise InvalidInput(f"line {header.line} has two columns named {name!r}; rename one")
    for row in rows[rows.index(header) + 1 :]:
        if row.parse_error:
            yield row.line, InvalidInput(row.parse_error)
        elif any(row.cells[len(names) :]):
            counts = f"{len(row.cells)} cells but the header has {len(names)}"
            yield row.line, InvalidInput(f"{counts}; quote cells that contain the delimiter")
        elif not is_repeated_header(header.cells, row.cells):
            yield row.line, dict(zip(header.cells, row.cells + [""] * len(names), strict=False))
