"""Reads CSV, TSV and XLSX files into rows of text, for tables and for datasets."""

from askwhy.errors import InvalidInput
from askwhy_server.context.tables.delimited import read_delimited_rows
from askwhy_server.context.tables.rows import HeaderPredicate, Row, SheetLimits
from askwhy_server.context.tables.workbook import read_workbook

_ZIP_SIGNATURE = b"PK\x03\x04"
_COMPOUND_FILE_SIGNATURE = b"\xd0\xcf\x11\xe0"


def is_workbook(data: bytes) -> bool:
    """Return whether `data` starts with the signature of an XLSX or XLS file."""
    return data.startswith((_ZIP_SIGNATURE, _COMPOUND_FILE_SIGNATURE))


def decode_utf8(data: bytes) -> str:
    """Decode UTF-8 with an optional byte-order mark. InvalidInput names the first invalid line."""
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        fix = 'save the file as UTF-8 (in Excel, "CSV UTF-8")'
        raise InvalidInput(f"line {line:,} is not UTF-8 text; {fix}") from None


def read_sheet(
    data: bytes, limits: SheetLimits, is_header: HeaderPredicate | None = None
) -> list[Row]:
    """Return the non-blank rows of the file `data`, including titles and the header.

    If given, `is_header` selects the separator or worksheet that yields a matching row.
    Raises InvalidInput if the file is malformed, is ambiguous or exceeds `limits`.
    """
    if data.startswith(_COMPOUND_FILE_SIGNATURE):
        raise InvalidInput("an old or password-protected workbook; save it as plain XLSX or CSV")
    if is_workbook(data):
        return read_workbook(data, limits, is_header)
    text = decode_utf8(data)
    if (offset := text.find("\0")) >= 0:
        line = text.count("\n", 0, offset) + 1
        raise InvalidInput(f"line {line:,} has a NUL character; remove it, or save as UTF-8")
    return read_delimited_rows(text, limits, is_header)
