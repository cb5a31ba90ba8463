"""Validates an XLSX archive before calamine loads it, and reads the cells' number formats.

calamine allocates 32 bytes for every position in a sheet's bounding box and copies a shared string
into every cell that references it, so a 5 kB file can take gigabytes. It exposes neither number
formats nor formulas.
"""

import io
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from xml.parsers import expat

from askwhy.errors import InvalidInput
from askwhy_server.context.tables.rows import HEADER_SEARCH_ROWS, SheetLimits, check_limit

NumberFormats = dict[tuple[int, int], str]
"""Format codes by 1-based (row, column), for the cells with a percent or zero-padded format."""

_BUILTIN_FORMATS = {"9": "0%", "10": "0.00%"}
_FORMAT_LITERAL = re.compile(r'"[^"]*"|\\.')
# A sheet may span this many positions per filled cell, and a workbook `_MAX_EMPTY_CELLS` more.
_POSITIONS_PER_CELL, _MAX_EMPTY_CELLS = 32, 2**20
_CHUNK_SIZE = 2**16


@dataclass(slots=True)
class _Element:
    tag: str
    attributes: dict[str, str]
    text: str = ""


class WorkbookArchive:
    """The XML parts of the XLSX file `data`. Raises InvalidInput if they exceed `limits`."""

    def __init__(self, data: bytes, limits: SheetLimits) -> None:
        self._limits, self._parts = limits, {}
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            unpacked_size = sum(member.file_size for member in archive.infolist())
            check_limit(unpacked_size, limits.unpacked_bytes, "bytes when unpacked")
            for member in archive.infolist():
                if (path := member.filename.lower()).endswith((".xml", ".rels")):
                    self._parts[path] = archive.open(member).read(member.file_size)
        self._string_lengths: list[int] = []
        for element in self._iterate_elements("xl/sharedstrings.xml"):
            if element.tag == "si":
                self._string_lengths.append(0)
            elif self._string_lengths:
                self._string_lengths[-1] += len(element.text)
        self._style_formats = self._read_style_formats()
        self._empty_cell_count = self._text_length = 0

    def repack_parts(self) -> io.BytesIO:
        """Return an archive of the size-checked parts: calamine ignores declared member sizes."""
        with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
            for path, content in self._parts.items():
                archive.writestr(path, content)
        file.seek(0)
        return file

    def scan_visible_sheets(self) -> Iterator[tuple[str, NumberFormats]]:
        """Validate each visible worksheet, and yield its name and number formats."""
        relationships = self._find_attributes("xl/_rels/workbook.xml.rels", "Relationship")
        targets = {relationship["Id"]: relationship["Target"] for relationship in relationships}
        # Writers that cannot calculate store 0 as the result and request a calculation on load.
        settings = self._find_attributes("xl/workbook.xml", "calcPr")
        is_stale = any(setting.get("fullCalcOnLoad") in ("1", "true") for setting in settings)
        unscanned_paths = set(self._parts)
        for sheet in self._find_attributes("xl/workbook.xml", "sheet"):
            (target,) = (targets[value] for key, value in sheet.items() if key.endswith(":id"))
            path = "xl/" + target.lower().removeprefix("/").removeprefix("xl/")
            if sheet.get("state", "visible") == "visible" and "chartsheets/" not in path:
                unscanned_paths.remove(path)  # Raises for a missing or doubly referenced part.
                yield sheet["name"], self._scan_sheet(path, is_stale)

    def _scan_sheet(self, path: str, is_stale: bool) -> NumberFormats:
        number_formats, row_numbers, column_numbers, cell_count = {}, set(), set(), 0
        for row_number, column_number, attributes, children in self._iterate_cells(path):
            value, cell_type = children.get("v"), attributes.get("t")
            if "f" in children and not _is_calculated(value, cell_type, is_stale):
                reference = attributes.get("r", f"R{row_number}C{column_number}")[:20]
                raise InvalidInput(
                    f"the formula in cell {reference} has no stored result; "
                    "recalculate the workbook in a spreadsheet program and save it"
                )
            if value and cell_type == "s":
                self._text_length += self._string_lengths[int(value)]
            if code := self._style_formats.get(attributes.get("s", "0")):
                number_formats[row_number, column_number] = code
            row_numbers.add(row_number)
            column_numbers.add(column_number)
            cell_count += 1
            self._limits.check_shape(len(row_numbers) - HEADER_SEARCH_ROWS, len(column_numbers))
        area = max(row_numbers, default=0) * max(column_numbers, default=0)
        check_limit(area, 4 * self._limits.cells, "cells, counting empty ones")
        self._empty_cell_count += max(0, area - _POSITIONS_PER_CELL * cell_count)
        check_limit(self._empty_cell_count, _MAX_EMPTY_CELLS, "empty cells between the filled ones")
        check_limit(self._text_length, self._limits.unpacked_bytes, "characters of text")
        return number_formats

    def _iterate_cells(
        self, path: str
    ) -> Iterator[tuple[int, int, dict[str, str], dict[str, str]]]:
        """Yield each filled cell's 1-based row and column, attributes, and child text by tag."""
        row_number = cell_row = column_number = 0
        cell, children = None, dict[str, str]()
        for element in chain(self._iterate_elements(path), [_Element("end", {})]):
            if element.tag in ("f", "v", "is"):
                children[element.tag] = element.text.strip()
                continue
            if cell and children:
                yield cell_row, column_number, cell.attributes, children
            cell, children = element if element.tag == "c" else None, {}
            if element.tag == "row":
                row_number, column_number = int(element.attributes.get("r", row_number + 1)), 0
            elif cell and "r" in cell.attributes:
                cell_row, column_number = _parse_reference(cell.attributes["r"])
            elif cell:
                cell_row, column_number = row_number, column_number + 1

    def _read_style_formats(self) -> dict[str, str]:
        """Return the percent and zero-padded format codes by style index."""
        codes, style_codes = dict(_BUILTIN_FORMATS), list[str]()
        for element in self._iterate_elements("xl/styles.xml"):
            format_id = element.attributes.get("numFmtId", "")
            if element.tag == "numFmt":
                codes[format_id] = _FORMAT_LITERAL.sub("x", element.attributes["formatCode"][:255])
            elif element.tag == "cellXfs":  # The preceding `xf` elements are named styles.
                style_codes.clear()
            elif element.tag == "xf":
                style_codes.append(codes.get(format_id, ""))
        indexed_codes = enumerate(style_codes)
        return {
            str(index): code for index, code in indexed_codes if "%" in code or set(code) == {"0"}
        }

    def _find_attributes(self, path: str, tag: str) -> Iterator[dict[str, str]]:
        return (
            element.attributes for element in self._iterate_elements(path) if element.tag == tag
        )

    def _iterate_elements(self, path: str) -> Iterator[_Element]:
        """Stream a part's elements in document order, without namespace prefixes or a tree."""
        elements: list[_Element] = []

        def append_element(name: str, attributes: dict[str, str]) -> None:
            elements.append(_Element(name.rpartition(":")[2], attributes))

        def append_text(text: str) -> None:
            elements[-1].text += text

        def reject_dtd(*_: object) -> None:
            raise ValueError(f"{path} has a DTD, whose entities could expand without limit")

        parser, content = expat.ParserCreate(), self._parts.get(path, b"")
        parser.StartElementHandler, parser.CharacterDataHandler = append_element, append_text
        parser.StartDoctypeDeclHandler, parser.buffer_text = reject_dtd, True
        for start in range(0, len(content), _CHUNK_SIZE):
            parser.Parse(content[start : start + _CHUNK_SIZE], start + _CHUNK_SIZE >= len(content))
            yield from elements[:-1]  # The last element's text may continue in the next chunk.
            del elements[:-1]
        yield from elements


def _is_calculated(result: str | None, cell_type: str | None, is_stale: bool) -> bool:
    """Return whether a formula's stored `result` is real. Empty text has the type "str"."""
    if is_stale and not (result or "").strip("0."):
        return False
    return bool(result) or (result == "" and cell_type == "str")


def _parse_reference(reference: str) -> tuple[int, int]:
    """Convert a cell reference such as "C2" to the 1-based (row, column) (2, 3)."""
    letters, column_number = reference.rstrip("0123456789"), 0
    for letter in letters[:8].upper():
        column_number = 26 * column_number + ord(letter) - ord("@")
    return int(reference[len(letters) :]), column_number
