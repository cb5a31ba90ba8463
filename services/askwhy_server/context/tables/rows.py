"""The rows of a sheet, and the size limits that a reader enforces."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from askwhy.errors import InvalidInput

HEADER_SEARCH_ROWS = 30
"""The number of leading non-blank rows that are searched for the header."""

HeaderPredicate = Callable[[Sequence[str]], bool]


@dataclass(frozen=True, slots=True)
class Row:
    """One record. `line` is its 1-based first line; `fault` is its parse error, if any."""

    line: int
    cells: list[str]
    parse_error: str | None = None
    follows_blank_row: bool = False
    separator: str = ""


@dataclass(frozen=True)
class SheetLimits:
    """Maximum counts of data rows, columns and cells, and a workbook's maximum unpacked size."""

    rows: int
    columns: int
    cells: int
    unpacked_bytes: int

    def check_shape(self, row_count: int, column_count: int) -> None:
        """Raise InvalidInput if a sheet of this shape exceeds a limit."""
        check_limit(row_count, self.rows, "rows")
        check_limit(column_count, self.columns, "columns")
        check_limit(row_count * column_count, self.cells, "cells")


def check_limit(size: int, limit: int, unit: str) -> None:
    """Raise InvalidInput, naming `limit` and `unit`, if `size` exceeds `limit`."""
    if size > limit:
        raise InvalidInput(
            f"more than {limit:,} {unit}, which is the limit; keep only the part that you need"
        )


def drop_blank_rows(rows: Iterable[Row], limits: SheetLimits) -> list[Row]:
    """Return the non-blank rows with stripped cells. Raise as soon as `limits` is exceeded."""
    kept_rows: list[Row] = []
    column_count, blank_count, follows_blank_row = 0, 0, False
    for row in rows:
        cells = list(map(str.strip, row.cells))
        if not (row.parse_error or any(cells)):
            blank_count, follows_blank_row = blank_count + 1, True
            check_limit(blank_count, 2 * limits.rows, "blank rows")
            continue
        kept_rows.append(Row(row.line, cells, row.parse_error, follows_blank_row, row.separator))
        column_count, follows_blank_row = max(column_count, len(cells)), False
        # Allow for titles and the header. The caller that finds the header checks the exact count.
        limits.check_shape(len(kept_rows) - HEADER_SEARCH_ROWS, column_count)
    return kept_rows
