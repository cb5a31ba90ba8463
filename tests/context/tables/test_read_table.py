import csv

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from askwhy.errors import InvalidInput
from askwhy.v1.types_pb2 import Table
from askwhy_server.context.tables import ParsedTable, read_table

MEDALS = ParsedTable(["Nation", "Gold", "Silver"], [["Orn", "12", "3"], ["Kell, North", "7", "0"]])
MEDALS_CSV = 'Nation,Gold,Silver\nOrn,12,3\n"Kell, North",7,0\n'
SEMICOLON_CSV = "Nation;Gold;Silver\nOrn;12;3\nKell, North;7;0\n"
PARTIAL_HEADER = ["Name", "column 2", "column 3"]


def read_file(source):
    return read_table(Table(file=source.encode() if isinstance(source, str) else source))


@pytest.mark.parametrize(
    "text",
    [
        MEDALS_CSV,
        "\ufeff" + MEDALS_CSV,
        MEDALS_CSV.replace("\n", "\r\n"),
        MEDALS_CSV.replace("\n", "\r"),
        MEDALS_CSV.replace("\n", "\n\n"),
        MEDALS_CSV.replace("\n", ",\n"),
        MEDALS_CSV.replace("\n", "\n,,\n"),
        MEDALS_CSV + ",,\n" * 100_000,
        "Medals\n" + MEDALS_CSV,
        "Medals,,\n" + MEDALS_CSV,
        "Medals,,\nExported:,2024-05-01,\n,,\n" + MEDALS_CSV,
        "Medals, by nation\n" + MEDALS_CSV,
        MEDALS_CSV.replace('"Kell', 'NATION,GOLD,SILVER\n"Kell'),
        MEDALS_CSV.replace('"Kell', '\ufeff"Nation","Gold","Silver"\n"Kell'),
        "Medals\n"
        + MEDALS_CSV.replace('"Kell', ',,Page 1 of 2\n\fMedals\nNation,Gold,Silver\n"Kell')
        + ",,Page 2 of 2",
        f"```csv\n{MEDALS_CSV}```\n",
        'Nation , Gold , Silver\nOrn , 12 , 3\n "Kell, North" , 7 , 0',
        SEMICOLON_CSV,
        "sep=;\n" + SEMICOLON_CSV,
        "Medals, by nation\n\n" + SEMICOLON_CSV,
        SEMICOLON_CSV.replace(";", "\t"),
        SEMICOLON_CSV.replace(";", "|"),
    ],
    ids=lambda text: repr(text[:30]),
)
def test_csv_dialects_and_layouts_parse_to_the_same_table(text):
    assert read_file(text) == MEDALS


@pytest.mark.parametrize(
    ("text", "columns", "rows"),
    [
        ("A;B\n1,5;2,5\n3,5;4,5", ["A", "B"], [["1,5", "2,5"], ["3,5", "4,5"]]),
        ("Name;Span, m\nKell;1,5", ["Name", "Span, m"], [["Kell", "1,5"]]),
        ("A,A,,A 2\n1,2,3,4", ["A", "A 3", "column 3", "A 2"], [["1", "2", "3", "4"]]),
        (",Gold\n0,12\n1,7", ["column 1", "Gold"], [["0", "12"], ["1", "7"]]),
        ("Name,\nKell,1911\nOrn,1920", ["Name", "column 2"], [["Kell", "1911"], ["Orn", "1920"]]),
        ("Name,,\nAnn,1,2\nBob,3,4", PARTIAL_HEADER, [["Ann", "1", "2"], ["Bob", "3", "4"]]),
        ("Name,,\n\nAnn,1,x\n\nBob,3,y", PARTIAL_HEADER, [["Ann", "1", "x"], ["Bob", "3", "y"]]),
        ("A,,C\nx,y,z", ["A", "column 2", "C"], [["x", "y", "z"]]),
        ("Staff,,\n,,\nA,B,C\nx,y,z", ["A", "B", "C"], [["x", "y", "z"]]),
        ("Staff,,\nA,B,C\nx,y,3 May", ["A", "B", "C"], [["x", "y", "3 May"]]),
        ("Spans,\nName,Metres\nKell,90", ["Name", "Metres"], [["Kell", "90"]]),
        ("Medals,,\nNation,2020,2024\nOrn,1,2", ["Nation", "2020", "2024"], [["Orn", "1", "2"]]),
        ("A,B\nPage 1,5\nA,B\nx\nA,B", ["A", "B"], [["Page 1", "5"], ["x", ""]]),
        (",A,B\n0,x,y\n1,A,B", ["column 1", "A", "B"], [["0", "x", "y"]]),
        ("word\nant\nword", ["word"], [["ant"], ["word"]]),
        ("A,B\nA,\nA,B\n,B", ["A", "B"], [["A", ""], ["A", "B"], ["", "B"]]),
        ("A,B,C\nA,B,1", ["A", "B", "C"], [["A", "B", "1"]]),
        ("A,B,C\n1\n1,2,3,,", ["A", "B", "C"], [["1", "", ""], ["1", "2", "3"]]),
        ("Name\nKell\nOrn; Voss\nLee\nAnn", ["Name"], [["Kell"], ["Orn; Voss"], ["Lee"], ["Ann"]]),
        ('A\tB\n"Kell" bridge\t1', ["A", "B"], [['"Kell" bridge', "1"]]),
        ('A;B\n1;"a,b\nc,d\ne,f\ng,h"', ["A", "B"], [["1", "a,b\nc,d\ne,f\ng,h"]]),
        ('A,B\n"two\nlines",1', ["A", "B"], [["two\nlines", "1"]]),
    ],
)
def test_irregular_tables_keep_every_cell(text, columns, rows):
    assert read_file(text) == ParsedTable(columns, rows)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("a,b;c\nd,e;f", "both commas and semicolons"),
        ("Bridges,\nKell,Orn\nVoss,Lee", "line 1 could be a title or the header"),
        ("Name,,\nAnn,Oslo,red\nBob,Bonn,blue", "line 1 could be a title or the header"),
        ("Name,,\nAnn,Oslo,A1\nBob,Bonn,B2", "line 1 could be a title or the header"),
        ("Price\n1,5\n2,5", "line 1 could be a title or the header"),
        (",,Score\nAnn,red,absent\nBo,blue,4", "line 1 could be a title or the header"),
        ("Team,Medals,\nNation,Gold,Silver\nOrn,1,2", "lines 1 and 2 both look like column names"),
        ("Team,Medals,\nNation,Gold,Silver\nOrn,1,2\nKell,1,", "both look like column names"),
        ("Name,Cost\nKell,5\nOrn,1,000\nLee,7", "line 3 has 3 cells but the header has 2"),
        ('Name,Cost\n"Kell,5\nOrn,1', "line 2: a quote is unclosed"),
        ("Name,Cost\n", "no rows"),
        (" \n", "no rows"),
        ("Name,Cost\nZoë,1".encode("cp1252"), "line 2 is not UTF-8"),
        ("Name,Cost\nKell,1".encode("utf-16-le"), "line 1 has a NUL"),
        (b"\xd0\xcf\x11\xe0 old", "old or password-protected"),
        (b"PK\x03\x04 cut short", "not a readable XLSX"),
    ],
)
def test_invalid_file_raises_error_naming_the_cause(source, message):
    with pytest.raises(InvalidInput, match=message):
        read_file(source)


@pytest.mark.parametrize(
    "build_message", [lambda text: Table(csv=text), lambda t: Table(file=t.encode())]
)
def test_size_limits_are_exact_and_never_truncate(build_message):
    assert len(read_table(build_message("a,b\n" + "1,2\n" * 20_000)).rows) == 20_000
    for text, message in [
        ("a,b\n" + "1,2\n" * 20_001, "20,000 rows"),
        ("a,b\n" + "1,2\n" * 1_000_000, "20,000 rows"),
        (("a," * 500 + "a\n") * 2, "500 columns"),
        ("ab," * 1_000_000, "500 columns"),
        (("a," * 99 + "a\n") * 5_002, "500,000 cells"),
    ]:
        with pytest.raises(InvalidInput, match=message):
            read_table(build_message(text))


def test_exact_csv_is_parsed_without_layout_detection():
    assert read_table(Table(csv="a;b,,a;b\n 1,,\n,,\n")) == ParsedTable(
        ["a;b", "", "a;b"], [[" 1", "", ""], ["", "", ""]]
    )
    with pytest.raises(InvalidInput, match="line 2 has 1 cells"):
        read_table(Table(csv="a,b\n1\n"))


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 4), st.data())
def test_table_round_trips_through_its_message(width, data):
    row = st.lists(st.text(' ,;"\r\n\ta1é\ufeff\0', max_size=5), min_size=width, max_size=width)
    table = ParsedTable(data.draw(row), data.draw(st.lists(row, min_size=1, max_size=4)))
    assert read_table(table.to_message()) == table


@settings(derandomize=True, deadline=None, max_examples=500)
@given(st.text(',,;"\n\n\t a1', min_size=1, max_size=30))
def test_any_text_parses_to_a_rectangle_or_raises_invalid_input(text):
    try:
        table = read_file(text)
    except InvalidInput:
        return
    assert {len(row) for row in table.rows} == {len(set(table.columns))}


def test_backslash_escaped_quotes_are_parsed():
    table = read_file(b'"Song","Year"\n"\\"Orn\\"\n(live)","1999"\n"a\\\\b","2001"\n')
    assert table.rows == [['"Orn"\n(live)', "1999"], ["a\\b", "2001"]]
    assert read_file(b'Path,Size\n"C:\\",3\n').rows == [["C:\\", "3"]]


def test_long_cell_is_parsed_without_changing_the_process_csv_limit():
    assert read_file("a,b\n1," + "x" * 200_000).rows == [["1", "x" * 200_000]]
    assert csv.field_size_limit() == 131_072
