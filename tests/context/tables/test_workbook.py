import datetime
import io
import zipfile

import openpyxl
import pytest

from askwhy.errors import InvalidInput
from askwhy.v1.types_pb2 import Table
from askwhy_server.context.tables import TABLE_LIMITS, ParsedTable, read_table, workbook

MEDALS = ParsedTable(["Nation", "Gold", "Silver"], [["Orn", "12", "3"], ["Kell, North", "7", "0"]])
SHEET, STRINGS = "xl/worksheets/sheet1.xml", "xl/sharedStrings.xml"
HEADER_XML = '<row><c t="str"><v>a</v></c><c t="str"><v>b</v></c></row>'


def read_file(data):
    return read_table(Table(file=data))


def build_workbook(edit=None, merged_ranges=(), **sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
        for merged_range in merged_ranges:
            sheet.merge_cells(merged_range)
    if edit:
        edit(book)
    book.save(file)
    return file.getvalue()


def build_raw_workbook(rows_xml, trailer="", parts=(), needs_calculation=False):
    """Build a workbook from the XML of its rows, with `parts` added or replaced."""

    def set_calculation_flag(book):
        book.calculation.fullCalcOnLoad = needs_calculation

    template = zipfile.ZipFile(io.BytesIO(build_workbook(set_calculation_flag, S=[])))
    contents = {name: template.read(name) for name in template.namelist()}
    contents[SHEET] = f"<worksheet><sheetData>{rows_xml}</sheetData>{trailer}</worksheet>"
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in (contents | dict(parts)).items():
            archive.writestr(name, content)
    return file.getvalue()


def test_title_margin_and_notes_sheet_are_skipped():
    rows = [["Medals"], [], MEDALS.columns, ["Orn", 12, 3.0], [], ["Kell, North", 7, 0]]
    data = build_workbook(Notes=[["Draft"]], Data=[[None, *row] for row in rows])
    assert read_file(data) == MEDALS


@pytest.mark.parametrize(
    ("value", "number_format", "expected"),
    [
        (datetime.date(1911, 5, 2), "yyyy-mm-dd", "1911-05-02"),
        (datetime.datetime(2020, 5, 2, 9, 30), "d/m/yy h:mm", "2020-05-02 09:30:00"),
        (datetime.time(9, 30), "h:mm", "09:30:00"),
        (datetime.timedelta(hours=26.5), "[h]:mm:ss", "26:30:00"),
        (0.1 + 0.2, "General", "0.3"),
        (0.07, "0%", "7%"),
        (0.075, "0.0%", "7.5%"),
        (7, '0"%"', "7"),
        (501, "00000", "00501"),
        (1234567890123456, "General", "1234567890123456"),
        (True, "General", "TRUE"),
        ("#DIV/0!", "General", "#DIV/0!"),
    ],
)
def test_cell_is_read_as_displayed(value, number_format, expected):
    def set_number_format(book):
        book["S"]["C3"].number_format = number_format

    data = build_workbook(set_number_format, S=[[], [None, "a", "b"], [None, "x", value]])
    assert read_file(data).rows == [["x", expected]]


def test_escaped_control_characters_are_decoded():
    strings = "<sst><si><t>a_x000D_\nb</t></si><si><t>_x005F_x000D_</t></si></sst>"
    rows_xml = '<row><c t="s"><v>0</v></c><c t="s"><v>1</v></c></row>'
    rows_xml += '<row><c t="inlineStr"><is><t>c_x000D_d</t></is></c></row>'
    data = build_raw_workbook(HEADER_XML + rows_xml, parts={STRINGS: strings})
    assert read_file(data).rows == [["a\r\nb", "_x000D_"], ["c\rd", ""]]


def test_two_data_sheets_are_ambiguous_unless_one_is_hidden():
    def hide_old_sheet(book):
        book["Old"].sheet_state = "hidden"

    sheets = {"Old": [["a", "b"], [1, 2]], "New": [MEDALS.columns, *MEDALS.rows]}
    with pytest.raises(InvalidInput, match="'Old', 'New'"):
        read_file(build_workbook(**sheets))
    assert read_file(build_workbook(hide_old_sheet, **sheets)) == MEDALS


def test_merged_cells_keep_their_value():
    rows = [["Region", "Q1", "Q2"], ["North", 1, 2], [None, "closed"], ["South", 3, 4], ["Draft"]]
    data = build_workbook(merged_ranges=["A2:A3", "B3:C3", "A5:C5"], S=rows)
    assert read_file(data).rows == [
        ["North", "1", "2"],
        ["North", "closed", "closed"],
        ["South", "3", "4"],
        ["Draft", "", ""],
    ]


def test_merges_for_layout_add_no_rows_or_columns():
    rows = [["Staff"], ["Name", None, "City", "Team"], ["Ann", None, "Oslo", "red"]]
    data = build_workbook(merged_ranges=["A1:D1", "A2:B2", "A3:B4", "C3:C4"], S=rows)
    assert read_file(data) == ParsedTable(["Name", "City", "Team"], [["Ann", "Oslo", "red"]])


def build_formula_workbook(cell_xml, needs_calculation):
    rows_xml = f'{HEADER_XML}<row><c r="A2"><v>1</v></c><c r="B2" {cell_xml}</c></row>'
    return build_raw_workbook(rows_xml, needs_calculation=needs_calculation)


@pytest.mark.parametrize(
    ("cell_xml", "needs_calculation"),
    [
        ("><f>A2*2</f>", False),
        ("><f>A2*2</f><v/>", False),
        ('><f t="shared" si="0"/>', False),
        ('t="str"><f>A2*2</f>', False),
        ("><f>A2*2</f><v>0</v>", True),
        ("><f>A2*2</f><v>0.0</v>", True),
    ],
)
def test_uncalculated_formula_is_rejected_by_cell_reference(cell_xml, needs_calculation):
    with pytest.raises(InvalidInput, match="formula in cell B2 has no stored result"):
        read_file(build_formula_workbook(cell_xml, needs_calculation))


@pytest.mark.parametrize(
    ("cell_xml", "needs_calculation", "expected"),
    [
        ("><f>A2-1</f><v>0</v>", False, "0"),
        ('t="str"><f>""</f><v></v>', False, ""),
        ("><f>A2*2</f><v>2</v>", True, "2"),
    ],
)
def test_calculated_formula_is_read_as_its_result(cell_xml, needs_calculation, expected):
    assert read_file(build_formula_workbook(cell_xml, needs_calculation)).rows == [["1", expected]]


@pytest.mark.parametrize(
    ("rows_xml", "parts", "message"),
    [
        ("<row><c><v>1</v></c></row>" * 30_000, {}, "20,000 rows"),
        (f"<row>{'<c><v>1</v></c>' * 100_000}</row>", {}, "500 columns"),
        (" " * TABLE_LIMITS.unpacked_bytes, {}, "bytes when unpacked"),
        ('<row><c r="ALL50000"><v>1</v></c></row>', {}, "cells, counting empty ones"),
        ('<row r="900000"><c><v>1</v></c></row>', {}, "empty cells between"),
        (
            '<row><c t="s"><v>0</v></c></row>' * 1_000,
            {STRINGS: f"<sst><si><t>{'x' * 100_000}</t></si></sst>"},
            "characters of text",
        ),
        ("", {STRINGS: '<!DOCTYPE sst [<!ENTITY a "b">]><sst/>'}, "not a readable XLSX"),
    ],
    ids=["rows", "columns", "unpacked", "sparse", "tall", "shared string", "entities"],
)
def test_oversized_workbook_is_rejected_before_loading(monkeypatch, rows_xml, parts, message):
    monkeypatch.setattr(
        workbook.WorkbookArchive, "repack_parts", lambda _: pytest.fail("it was loaded")
    )
    with pytest.raises(InvalidInput, match=message):
        read_file(build_raw_workbook(HEADER_XML + rows_xml, parts=parts))


def test_merged_ranges_are_clipped_to_the_data_and_limited():
    rows_xml = HEADER_XML + "<row><c><v>1</v></c><c><v>2</v></c></row>" * 1_000

    def read_merged_workbook(reference, count):
        ranges = f'<mergeCell ref="{reference}"/>' * count
        return read_file(build_raw_workbook(rows_xml, f"<mergeCells>{ranges}</mergeCells>"))

    assert read_merged_workbook("B2:XFD1048576", 1).rows == [["1", "2"]] * 1_000
    with pytest.raises(InvalidInput, match="merged cells"):
        read_merged_workbook("A2:XFD1048576", 1_000)
