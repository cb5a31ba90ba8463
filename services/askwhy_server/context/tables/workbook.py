"""Reads the worksheet of an XLSX file that holds the data, with every cell as text."""

import datetime
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import product

from python_calamine import CalamineSheet, CalamineWorkbook, CellError

from askwhy.errors import InvalidInput
from askwhy_server.context.tables.header import find_header
from askwhy_server.context.tables.rows import (
    HEADER_SEARCH_ROWS,
    HeaderPredicate,
    Row,
    SheetLimits,
    check_limit,
)
from askwhy_server.context.tables.workbook_archive import NumberFormats, WorkbookArchive

_MergedRange = tuple[tuple[int, int], tuple[int, int]]
"""The 0-based (row, column) of its first and last cell."""


def read_workbook(data: bytes, limits: SheetLimits, is_header: HeaderPredicate | None) -> list[Row]:
    """Return the non-blank rows of the data worksheet. See `read_sheet` for the parameters."""
    sheets, merged_ranges = {}, {}
    try:
        archive = WorkbookArchive(data, limits)
        formats_by_sheet = dict(archive.scan_visible_sheets())
        workbook = CalamineWorkbook.from_filelike(archive.repack_parts())
        for name, number_formats in formats_by_sheet.items():
            sheet = workbook.get_sheet_by_name(name, load_merged_cells=True)
            if rows := _read_rows(sheet, number_formats):
                sheets[name], merged_ranges[name] = rows, sheet.merged_cell_ranges
    except InvalidInput:
        raise
    except Exception as error:  # zipfile, zlib, ElementTree and calamine share no error type.
        raise InvalidInput("not a readable XLSX workbook; save it again as XLSX or CSV") from error
    if not sheets:
        return []
    name, header_index = _select_sheet(sheets, is_header)
    _fill_merged_cells(sheets[name][header_index:], merged_ranges[name], limits)
    return sheets[name]


def _select_sheet(
    sheets: dict[str, list[Row]], is_header: HeaderPredicate | None
) -> tuple[str, int]:
    """Return the name of the only sheet that holds data, and the index of its header row."""
    if is_header:
        indices = {
            name: index
            for name, rows in sheets.items()
            for index, row in reversed(list(enumerate(rows[:HEADER_SEARCH_ROWS])))
            if is_header(row.cells)
        }
        names = list(indices) or list(sheets)[:1]
    else:  # A sheet of notes has one column or one row.
        names = [name for name, rows in sheets.items() if len(rows) > 1 and len(rows[-1].cells) > 1]
    name, *other_names = names = names or list(sheets)
    if other_names:
        listed_names = ", ".join(repr(name[:31]) for name in names[:5])
        raise InvalidInput(f"several sheets hold data ({listed_names}); hide or remove all but one")
    return name, indices.get(name, 0) if is_header else find_header(sheets[name])


def _read_rows(sheet: CalamineSheet, number_formats: NumberFormats) -> list[Row]:
    rows: list[Row] = []
    merged_lines = {top + 1 for (top, left), (_, right) in sheet.merged_cell_ranges if right > left}
    next_line = 1
    grid: Sequence[Sequence[object]] = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    for line, values in enumerate(grid, 1):
        cells = [
            _format_cell(value, number_formats.get((line, column), ""))
            for column, value in enumerate(values, 1)
        ]
        if any(cells):
            rows.append(Row(line, cells, follows_blank_row=line != next_line))
            # A title that is merged across columns ends a block, like one above a blank row.
            next_line = 0 if line in merged_lines and sum(map(bool, cells)) == 1 else line + 1
    return rows


def _fill_merged_cells(
    rows: Sequence[Row], merged_ranges: Sequence[_MergedRange], limits: SheetLimits
) -> None:
    """Copy each merged range's value to its other cells, in place.

    Columns without values stay empty, as merges there are only layout. A range that is alone in
    its row and spans several columns is a heading or a note, and keeps its value once.
    """
    row_indices = [row.line - 1 for row in rows]
    has_values = list(map(any, zip(*(row.cells for row in rows), strict=True)))
    cell_count = text_length = 0
    for (top, left), (bottom, right) in sorted(merged_ranges):
        merged_rows = rows[bisect_left(row_indices, top) : bisect_right(row_indices, bottom)]
        columns = range(left, min(right + 1, len(has_values)))
        cell_count += len(merged_rows) * max(1, len(columns))
        check_limit(cell_count, 2 * limits.cells, "merged cells")
        if not (columns and merged_rows and merged_rows[0].line == top + 1):
            continue
        cells = merged_rows[0].cells
        if len(columns) == 1 or any(cells[:left] + cells[left + 1 :]):
            for row, column in product(merged_rows, filter(has_values.__getitem__, columns)):
                row.cells[column] = cells[left]
                text_length += len(cells[left])
            check_limit(text_length, limits.unpacked_bytes, "characters of text")


def _format_cell(value: object, number_format: str) -> str:
    match value:
        case str():
            return value.strip()
        case bool():
            return str(value).upper()
        case CellError():
            return value.value
        case datetime.datetime() if value.time() == datetime.time():
            return value.date().isoformat()
        case datetime.timedelta() if value.days > 0:  # Elapsed time, displayed as 26:00:00.
            hours, remainder = str(value - datetime.timedelta(value.days)).split(":", 1)
            return f"{24 * value.days + int(hours)}:{remainder}"
        case int() | float() if "%" in number_format:
            return f"{value * 100:.15g}%"
        case int() | float() if value.is_integer() and abs(value) < 2**53:
            return str(int(value)).zfill(len(number_format))  # The format 00000 pads a postcode.
        case float():
            return f"{value:.15g}"  # Spreadsheets display 15 digits: 0.1 + 0.2 is 0.3.
    return str(value)
