"""Parses a table into a rectangular grid of text cells."""

import csv
import io
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

from askwhy.errors import InvalidContext, InvalidInput
from askwhy.limits import MAX_TABLE_BYTES, check_size
from askwhy.v1.types_pb2 import Table
from askwhy_server.context.tables.aggregate_rows import find_aggregate_indices
from askwhy_server.context.tables.delimited import split_records
from askwhy_server.context.tables.header import (
    assign_column_names,
    find_header,
    find_page_breaks,
    find_repeated_headers,
)
from askwhy_server.context.tables.rows import Row, SheetLimits
from askwhy_server.context.tables.sheet import read_sheet

TABLE_LIMITS = SheetLimits(rows=20_000, columns=500, cells=500_000, unpacked_bytes=16 * 2**20)


class ExcludedRow(NamedTuple):
    """A row that is not treated as data."""

    reason: Literal["title", "page break", "repeated header", "aggregate"]
    cells: list[str]
    row_index: int | None = None
    """Its index in `ParsedTable.rows`, or None if it was removed while parsing the file."""


@dataclass(frozen=True)
class ParsedTable:
    """Column names, and rows that each have one cell per column."""

    columns: list[str]
    rows: list[list[str]]
    is_semicolon_separated: bool = field(default=False, compare=False)
    """Whether the file was semicolon-separated, as is usual in locales with a decimal comma."""
    removed_rows: list[ExcludedRow] = field(default_factory=list, compare=False)
    """The file's titles and page breaks, which are not in `rows`."""
    aggregate_indices: frozenset[int] | None = field(default=None, compare=False)
    """The aggregates in `rows`, or None to detect them."""

    @cached_property
    def excluded_rows(self) -> list[ExcludedRow]:
        """`removed_rows`, then the repeated headers and the aggregates in `rows`."""
        headers = find_repeated_headers(self.columns, self.rows)
        indices = [index for index in range(len(self.rows)) if index not in headers]
        if not indices:  # Rows that all equal the header are data.
            return self.removed_rows
        if (aggregates := self.aggregate_indices) is None:
            positions = find_aggregate_indices([self.rows[index] for index in indices])
            aggregates = frozenset(indices[position] for position in positions)
        return self.removed_rows + [
            ExcludedRow(
                "repeated header" if index in headers else "aggregate", self.rows[index], index
            )
            for index in sorted(headers | aggregates)
        ]

    def to_message(self) -> Table:
        """Serialize to a message from which `read_table` returns an equal table."""
        text, separator = io.StringIO(), ";" if self.is_semicolon_separated else ","
        csv.writer(text, delimiter=separator).writerows([self.columns, *self.rows])
        if (
            self.is_semicolon_separated
        ):  # The separator disambiguates 1.250, and `Table.csv` cannot carry it.
            return Table(file=f"sep=;\r\n{text.getvalue()}".encode())
        return Table(csv=text.getvalue())


def read_table(table: Table) -> ParsedTable:
    """Parse `table`. Raise InvalidContext if it is malformed, ambiguous or over a limit."""
    check_size("table", len(table.file or table.csv), MAX_TABLE_BYTES, "bytes", InvalidContext)
    try:
        parsed_table = _parse_file(table.file) if table.file else _parse_exact_csv(table.csv)
        if not parsed_table.rows:
            raise InvalidInput("no rows; it needs a header and at least one row below it")
        if table.HasField("aggregate_rows"):
            indices, row_count = frozenset(table.aggregate_rows.indices), len(parsed_table.rows)
            if not all(0 <= index < row_count for index in indices):
                raise InvalidInput(f"aggregate_rows must be from 0 to {row_count - 1:,}")
            parsed_table = replace(parsed_table, aggregate_indices=indices)
    except InvalidInput as error:
        raise InvalidContext(f"table: {error}") from None
    return parsed_table


def _parse_exact_csv(text: str) -> ParsedTable:
    records: list[list[str]] = []
    for index, row in enumerate(split_records(text, ",", TABLE_LIMITS, exact=True)):
        _raise_parse_error(row)
        width = len(records[0] if records else row.cells)
        TABLE_LIMITS.check_shape(index, width)
        if row.cells:
            if len(row.cells) != width:
                raise _build_width_error(row, width, "give every row one cell per column")
            records.append(row.cells)
    return ParsedTable(records[0] if records else [], records[1:])


def _parse_file(data: bytes) -> ParsedTable:
    rows = read_sheet(data, TABLE_LIMITS)
    if not rows:
        return ParsedTable([], [])
    for row in rows:
        _raise_parse_error(row)
    header_index = find_header(rows)
    titles, (header, *body) = rows[:header_index], rows[header_index:]
    width = len(header.cells)
    TABLE_LIMITS.check_shape(len(body), width)
    page_breaks = find_page_breaks(titles, header, body)
    records = [header.cells]
    for row in (row for index, row in enumerate(body) if index not in page_breaks):
        if any(row.cells[width:]):
            fix = "quote cells that hold the separator, or name every column"
            raise _build_width_error(row, width, fix)
        records.append((row.cells + [""] * width)[:width])
    columns = filter(any, zip(*records, strict=True))
    names, *records = map(list, zip(*columns, strict=True))
    removed_rows = [ExcludedRow("title", row.cells) for row in titles]
    removed_rows += [ExcludedRow("page break", body[index].cells) for index in sorted(page_breaks)]
    return ParsedTable(assign_column_names(names), records, header.separator == ";", removed_rows)


def _raise_parse_error(row: Row) -> None:
    if row.parse_error:
        raise InvalidInput(f"line {row.line:,}: {row.parse_error}")


def _build_width_error(row: Row, width: int, fix: str) -> InvalidInput:
    return InvalidInput(
        f"line {row.line:,} has {len(row.cells):,} cells but the header has {width:,}; {fix}"
    )
