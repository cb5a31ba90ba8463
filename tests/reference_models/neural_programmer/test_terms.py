import datetime

import pytest
from babel.dates import format_date
from hypothesis import example, given
from hypothesis import strategies as st

from askwhy.v1.types_pb2 import Table
from askwhy_server.context.tables import ParsedTable, read_table
from askwhy_server.reference_models.neural_programmer.column_formats import infer_column_formats
from askwhy_server.reference_models.neural_programmer.terms import (
    ColumnFormat,
    TermKind,
    parse_terms,
)


def parse_single_term(text, **column_format):
    (term,) = parse_terms(text, ColumnFormat(**column_format))
    return term


def parse_column(text, index=1):
    """Return the values of a CSV column and its ambiguity message, if any."""
    table = read_table(Table(file=text.encode()))
    column_format, ambiguity = infer_column_formats(table)[index]
    return [
        parse_terms(row[index], column_format)[0].value for row in table.rows
    ], ambiguity and ambiguity.message


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1234567.5", 1_234_567.5),
        ("1,234,567.5", 1_234_567.5),
        ("1.234.567,5", 1_234_567.5),
        ("1 234 567,5", 1_234_567.5),
        ("1\u202f234\u202f567", 1_234_567),
        ("1'234'567.5", 1_234_567.5),
        ("12,34,567", 1_234_567),
        ("1.2345675E+06", 1_234_567.5),
        ("1.2345675E6", 1_234_567.5),
        ("1,250", 1250),
        ("1.250", 1.25),
        ("0,250", 0.25),
        ("3,5", 3.5),
        (".5", 0.5),
        ("４．５", 4.5),
        ("−7", -7),
        ("-$1,200.50", -1200.5),
        ("$-3", -3),
        ("€ 4.1 million", 4_100_000),
        ("$2.5bn", 2.5e9),
        ("£30k", 30_000),
        ("30K", 30_000),
        ("1.2M", 1_200_000),
        ("-2bn", -2e9),
        ("22nd", 22),
        ("twelve", 12),
        ("1:02:03.5", 3723.5),
    ],
)
def test_number_spellings_parse_to_their_value(text, value):
    assert parse_single_term(text).value == value


@given(st.text("0123456789٣", min_size=1, max_size=20))
def test_integer_fast_path_equals_the_pattern(text):
    assert parse_single_term(text) == parse_single_term(f"{text} ")


def test_dash_between_numbers_is_not_a_sign_and_lowercase_m_is_not_a_scale():
    values = [term.value for term in parse_terms("W 3–1, 1999-2000, 80m", ColumnFormat())]
    assert values == [None, 3, 1, 1999, 2000, 80, None]


SPELLINGS = ["%Y-%m-%d", "%Y/%m/%d", "%m/%d/%Y", "%m/%d/%y", "%d.%m.%Y", "%d %B %Y", "%b %d, %Y"]
SPELLINGS += ["%d-%b-%y", "%d-%b-%Y", "%B %dth %Y", "%Y-%m-%dT00:00:00", "%Y %b %d", "%d. %b. %Y"]
SPELLINGS += ["%m-%d-%y", "%d%b%Y", "%b/%d/%Y"]


@given(st.dates(datetime.date(1930, 1, 1), datetime.date(2029, 12, 31)), st.sampled_from(SPELLINGS))
def test_every_spelling_of_a_date_has_the_same_value_and_keys(date, spelling):
    actual, expected = (
        parse_single_term(date.strftime(spelling)),
        parse_single_term(date.isoformat()),
    )
    assert (actual.kind, actual.value, actual.keys) == (
        TermKind.DATE,
        expected.value,
        expected.keys,
    )
    assert expected.keys == (date.strftime("%B").lower(), str(date.day), str(date.year))


def test_dates_of_mixed_precision_sort_chronologically():
    texts = ["31 December 2009", "February 2010", "2010-02-02", "2010-02-02 09:30", "2011"]
    values = [parse_single_term(text).value for text in texts]
    assert values == sorted(set(values))


def test_words_match_without_case_accents_plurals_or_possessives():
    def get_keys(text):
        return [term.keys for term in parse_terms(text, ColumnFormat())]

    assert get_keys("Zoë's CITIES, matches & movies") == get_keys("zoe city match movie")


FRAGMENTS = st.sampled_from(
    [*"0123456789.,:-/ $'eTpmQH", "May", "MAYIS", "fırst quarter", "FY", "2011"]
)
LANGUAGES = st.sampled_from(["en", "tr"])


@example("fırst quarter", False, "en")
@given(st.text() | st.lists(FRAGMENTS, max_size=20).map("".join), st.booleans(), LANGUAGES)
def test_terms_of_any_text_are_in_order_and_finite(text, flag, language):
    end = 0
    for term in parse_terms(text, ColumnFormat(flag, flag, flag, language)):
        assert end <= term.start < term.end <= len(text)
        assert term.keys
        assert abs(term.value or 0) < float("inf")
        end = term.end


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("a;b\nx;1,250\ny;3,5\n", [1.25, 3.5]),
        ("a;b;c\nx;1.250;0,5\ny;980;2\n", [1250, 980]),
        ("a;b;c\nx;1,255;0.5\ny;980;2\n", [1255, 980]),
        ("a;b\nx;1.255\ny;980\n", [1255, 980]),
        ("a;b\nx;12,500\ny;980\n", [12_500, 980]),
        ("a,b\nx,1.255\ny,980\n", [1.255, 980]),
        ("a,b\nx,1.250\ny,1.000.000\n", [1250, 1_000_000]),
        ('a,b\nx,"1,255"\ny,980\n', [1255, 980]),
        ('a,b,c\nx,"1,250","1,2"\ny,980,3\n', [1250, 980]),
    ],
)
def test_decimal_mark_is_inferred_from_other_cells(text, values):
    assert parse_column(text) == (values, None)


def test_day_above_twelve_determines_the_field_order():
    assert parse_column("a,b\nx,03/04/2020\ny,25/04/2020\n") == parse_column(
        "a,b\nx,2020-04-03\ny,2020-04-25"
    )
    assert parse_column("a,b\nx,03/04/2020\ny,04/25/2020\n") == parse_column(
        "a,b\nx,2020-03-04\ny,2020-04-25"
    )


def test_year_month_is_distinguished_from_a_year_range():
    assert parse_column("a,b\nx,2010-11\ny,2010-06\n") == parse_column(
        "a,b\nx,Nov 2010\ny,June 2010\n"
    )
    assert parse_column("a,b\nx,2010-11\ny,2011-12\n")[0] == [2010, 2011]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (("Nov-10", "Jun-10"), ("2010-11-01", "2010-06-01")),
        (("Nov-10", "Jun-99"), ("2010-11-01", "1999-06-01")),
        (("Nov '10", "Jun '11"), ("2010-11-01", "2011-06-01")),
        (("11/2010", "6/2011"), ("2010-11-01", "2011-06-01")),
        (("20101103", "20110625"), ("2010-11-03", "2011-06-25")),
        (("03-11-10", "25-06-11"), ("2010-11-03", "2011-06-25")),
        (("20101103", "20999999"), ("20101103.0", "20999999.0")),
    ],
)
def test_short_dates_are_parsed_when_the_whole_column_matches(cells, expected):
    table = "a,b\nx,{}\ny,{}\n"
    assert parse_column(table.format(*cells)) == parse_column(table.format(*expected))


def test_ambiguity_message_names_the_cell():
    assert "Jun-11 could end in a year or a day" in parse_column("a,b\nx,Nov-10\ny,Jun-11\n")[1]
    assert "point in 1.250 could mark decimals" in parse_column("a\tb\nx\t1.250\ny\t980\n")[1]
    assert "point in 1.255 could mark decimals" in parse_column("a;b\nx;1.255\ny;2.375\n")[1]
    assert (
        "03/04/2020 could have the day or the month"
        in parse_column("a,b\nx,03/04/2020\ny,5/1/20")[1]
    )
    assert "1,255 could mark decimals or thousands" in parse_column("a;b\nx;1,255\ny;980\n")[1]


QUARTERS = ["Q{q} {y}", "{y}-Q{q}", "{y}Q{q}", "Q{q}/{y}", "{q}Q{y}", "{q}Q{yy}", "Q{q} '{yy}"]
QUARTERS += ["Q{q}-{yy}", "Q{q} {yy}", "Q{q} FY{yy}", "FY{y} Q{q}", "Qtr {q}, {y}", "T{q} {y}"]
QUARTERS += ["{word} quarter of {y}", "{q}. Quartal {y}", "Quarter {q} {y}", "{y} {word} quarter"]


@pytest.mark.parametrize("spelling", QUARTERS)
def test_quarter_spans_its_three_months(spelling):
    for q, word, start, end in ((1, "first", "01", "04"), (3, "third", "07", "10")):
        term = parse_single_term(spelling.format(q=q, word=word, y=2011, yy=11))
        assert term.keys == (f"q{q}", "2011")
        bounds = [parse_single_term(f"2011-{month}-01").value for month in (start, end)]
        assert [term.value, term.value + term.duration] == pytest.approx(bounds, abs=1e-9)


def test_half_year_is_a_date_but_similar_codes_are_not():
    assert parse_single_term("H2 2019").value == pytest.approx(
        parse_single_term("2019-07-01").value, abs=1e-9
    )
    terms = parse_terms(
        "H1, T2, Q50, IQ1 2019, the first quarter-final, 2nd quarterback", ColumnFormat()
    )
    assert TermKind.DATE not in {term.kind for term in terms}


@pytest.mark.parametrize(
    "language", ["de", "fr", "es", "it", "pt", "nl", "pl", "sv", "da", "nb", "cs", "ro", "el", "tr"]
)
@pytest.mark.parametrize("date_format", ["long", "full", "d-MMM-yy", "d MMM y", "LLLL y", "LLL-yy"])
def test_localized_dates_are_parsed(language, date_format):
    dates = [datetime.date(2018 + month % 3, month, 1) for month in range(1, 13)]
    cells = [format_date(date, date_format, language) for date in dates]
    ((column_format, ambiguity),) = infer_column_formats(
        ParsedTable(["Day"], [[cell] for cell in cells])
    )
    for cell, date in zip(cells, dates, strict=True):
        (term,) = [term for term in parse_terms(cell, column_format) if term.kind is TermKind.DATE]
        assert (term.value, ambiguity) == (parse_single_term(date.isoformat()).value, None)


@pytest.mark.parametrize(
    "cells",
    [
        ("Mrz 19", "Okt 18"),
        ("1er mars 2019", "1ER OCTOBRE 2018"),
        ("1. Ma\u0308rz 2019", "1. Oktober 2018"),
        ("1 марта 2019 г.", "1 октября 2018 г."),
        ("1. maaliskuuta 2019", "1. lokakuuta 2018"),
        ("1 MART 2019", "1 EKİM 2018"),
    ],
)
def test_month_name_variants_are_parsed(cells):
    table = "a,b\nx,{}\ny,{}\n"
    assert parse_column(table.format(*cells)) == parse_column(
        table.format("2019-03-01", "2018-10-01")
    )


@pytest.mark.parametrize(
    "cells",
    [
        ("Set 10", "Set 11"),
        ("Mars 96", "Mars 2020"),
        ("12 Pro", "13 Pro"),
        ("Mai", "Ann"),
    ],
)
def test_isolated_foreign_month_name_is_not_a_date(cells):
    assert infer_column_formats(ParsedTable(["A"], [[cell] for cell in cells])) == [
        (ColumnFormat(), None)
    ]


@pytest.mark.parametrize("text", ["1.10.12", "1.2.3", "3.25.10", "10.0.19041", "1.10.12.4"])
def test_dotted_version_is_not_a_date(text):
    term = parse_single_term(text)
    assert (term.kind, term.keys) == (TermKind.NUMBER, (text,))


def test_version_column_sorts_by_component():
    values, _ = parse_column("a,b\nx,1.9.20\nx,1.10\nx,1.10.12\nx,2.1.10\nx,10.10.12")
    assert values == sorted(set(values))


def test_dotted_date_with_a_short_year_needs_padding_or_a_date_column():
    expected = parse_column("a,b\nx,2012-10-01\ny,2019-03-25")
    assert parse_column("a,b\nx,01.10.12\ny,25.03.19") == expected
    assert parse_column("a,Datum\nx,1.10.12\ny,25.3.19") == expected
