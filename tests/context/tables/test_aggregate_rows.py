import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from askwhy.v1.types_pb2 import Table
from askwhy_server.context.tables import read_table

SHOPS = "Alder,2019,5\nBirch,2020,7\nCedar,2019,4\n"
NORTH, SOUTH, WEST = "North,Alder,5\nNorth,Birch,7", "South,Cedar,4\nSouth,Elm,9", "West,Fir,3"


def find_aggregates(rows, header="Name,Group,Sales"):
    table = read_table(Table(file=f"{header}\n{rows}".encode()))
    return {row.row_index for row in table.excluded_rows if row.reason == "aggregate"}


@pytest.mark.parametrize(
    "row",
    ["Total,,16", "Total sales,,16", "All shops,,16", "Overall,,$16.00", ",,16", "Average,,5.33"],
)
def test_last_row_that_adds_up_is_an_aggregate(row):
    assert find_aggregates(SHOPS + row) == {3}


@pytest.mark.parametrize(
    "row",
    [
        *("Total,,99", "Grand total,,17", "Sum,,", "Total Recall,1990,9", "Average,,9", ",,9"),
        *("Source: the tills", "* provisional,,", "Printed flyers,,", "Updated website,,", "Elm"),
    ],
)
def test_label_alone_never_excludes_a_row(row):
    assert find_aggregates(SHOPS + row) == set()
    assert find_aggregates(f"{row}\n{SHOPS}") == set()


@pytest.mark.parametrize("label", ["Insgesamt", "Toplam", "Всего", "合計", "总计", "합계"])
def test_total_in_another_language_is_an_aggregate_only_if_it_adds_up(label):
    assert find_aggregates(f"{SHOPS}{label},,16") == {3}
    assert find_aggregates(f"{SHOPS}{label},,17") == set()


@pytest.mark.parametrize(
    ("first", "second", "total", "expected"),
    [
        (3000, 2000, 5001, {2}),
        (3000, 2000, 5004, set()),
        (300_500, 200_100, 500_700, {2}),
        (300_500, 200_100, 500_900, set()),
        (300.25, 200.5, 501, {2}),
        (300.25, 200.5, 500.95, set()),
    ],
)
def test_sum_may_differ_only_by_rounding(first, second, total, expected):
    assert find_aggregates(f"Shell,x,{first}\nBP,y,{second}\nTotal,z,{total}") == expected


@pytest.mark.parametrize(
    "rows",
    [
        SHOPS + "Dogwood,,16",
        "1,Fiji,9\n2,Wales,7\n3,All Blacks,4",
        "1,x,5\n2,x,7\n3,x,",
        "2017-08-21,Total,160\n2019-12-26,Annular,120",
        "2017-08-21,Partial,160\n2019-12-26,Annular,120\n2020-12-14,Total,280",
        "Shell,,200\nTotal,,200",
        "Ann,Partial,2\nBob,Partial,2\nCy,Total,4\nDi,Minor,3",
        "Total,x,70\nPartial,x,20\nAnnular,x,30\nTotal,x,50\nPartial,x,25\nTotal,x,90",
        "N,a,12\nA,b,5\nB,c,7\nW,d,3\nF,e,3",
        ",1,46\nold,1,75\n,2,43\nnew,1,60\nnew,1,31",
        "Good,,10\nPoor,,20\nAverage,,15",
        "Excellent,,5\nGood,,4\nPoor,,1.5\nAverage,,3.5",
    ],
)
def test_rows_that_add_up_by_chance_are_data(rows):
    assert find_aggregates(rows) == set()


@settings(derandomize=True, deadline=None)
@given(
    st.lists(
        st.tuples(st.sampled_from(["Good", "Average", "Poor"]), st.integers(1, 6)), min_size=1
    ),
    st.sampled_from(["{},x,{}", "x,{},{}"]),
)
def test_rating_column_never_loses_rows(ratings, template):
    assert find_aggregates("\n".join(template.format(*rating) for rating in ratings)) == set()


@pytest.mark.parametrize(
    "values",
    [
        ("1.250", "980", "2.230"),
        ("1,250", "980", "2,230"),
        ("1,5", "2,25", "3,75"),
        ("$200", "($50)", "$150"),
        ("900K", "1.2M", "2.1M"),
        ("3:40", "4:30", "8:10"),
        ("33.3%", "66.65%", "100%"),
    ],
)
def test_sums_are_checked_in_each_number_format(values):
    assert find_aggregates("a;{}\nb;{}\nTotal;{}".format(*values), "sep=;\nName;Value") == {2}


@pytest.mark.parametrize("last_row", ["", "Grand Total,,28", ",,28", "Gesamtergebnis,,28"])
@pytest.mark.parametrize(
    "label", ["{} Total,", "Total {},", "{},Subtotal", "{} Ergebnis,", "Subtotal,", "{},", ","]
)
def test_subtotals_below_their_groups_are_aggregates(label, last_row):
    groups = zip((NORTH, SOUTH, WEST), ("North", "South", "West"), (12, 13, 3), strict=True)
    rows = "".join(f"{rows}\n{label.format(name)},{total}\n" for rows, name, total in groups)
    assert find_aggregates(rows + last_row) == {2, 5, 7} | ({8} if last_row else set())


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (f"Total,,16\n{SHOPS}", {0}),
        (f"{SHOPS}Total,,16\nAverage,,5.3\nSource: the tills", {3, 4}),
        (f"North,,12\n{NORTH}\nSouth,,13\n{SOUTH}", {0, 3}),
        (f"North,,12\n{NORTH}\nSouth,,13\n{SOUTH}\nTotal,,25", {0, 3, 6}),
        (f"{NORTH}\nSubtotal,,12\n{SOUTH}\n{WEST}", {2}),
        (f"{NORTH}\nNorth Total,,11\n{SOUTH}\nSouth Total,,13", {5}),
        (f"North\n{NORTH}\nTotal North,,12\nSouth\n{SOUTH}\nTotal South,,13", {3, 7}),
        (f"{NORTH}\n,Sum,12\n,Average,6\n{SOUTH}\n,Sum,13\n,Average,6.5", {2, 3, 6, 7}),
        ("N,1,12\nA,1,5\nB,1,7\nW,1,3\nF,1,3\nGrand Total,,15", {0, 3, 5}),
        (f"{WEST}\nTotal W,,3\n{NORTH}\nSum,,12\n{SOUTH}\nSum,,13\nTotal NS,,25", {1, 4, 7, 8}),
    ],
)
def test_aggregates_are_found_in_each_layout(rows, expected):
    assert find_aggregates(rows) == expected


def test_every_excluded_row_is_listed_with_its_reason():
    text = "Costs\nItem,Cost\nPen,4\nPage 1\nItem,Cost\nInk,6\nSUM,10\n"
    table = read_table(Table(file=text.encode()))
    assert table.rows == [["Pen", "4"], ["Ink", "6"], ["SUM", "10"]]
    assert table.excluded_rows == [
        ("title", ["Costs"], None),
        ("page break", ["Page 1"], None),
        ("page break", ["Item", "Cost"], None),
        ("aggregate", ["SUM", "10"], 2),
    ]
    assert read_table(Table(csv="Item,Cost\nPen,4\nItem,Cost\nInk,6\nSUM,10")).excluded_rows == [
        ("repeated header", ["Item", "Cost"], 1),
        ("aggregate", ["SUM", "10"], 3),
    ]


def test_total_is_found_below_many_labels_that_do_not_add_up():
    rows = "".join(f"All Saints {index},,{9000 - 20 * index}\n" for index in range(1, 401))
    assert find_aggregates(f"Elm,,5000\n{rows}Total,,2001000") == {401}
