import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from askwhy_server.context.tables import ParsedTable
from askwhy_server.datasets.metrics.denotations import (
    compute_denotation_accuracy,
    format_items,
    parse_items,
)
from askwhy_server.reference_models.neural_programmer.decoding import (
    SelectionLogProbs,
    compute_effect_mask,
    decode_best_path,
)
from askwhy_server.reference_models.neural_programmer.likelihood import (
    GraphBatch,
    compute_likelihood,
    encode_graph,
)
from askwhy_server.reference_models.neural_programmer.matching import MAX_PIVOTS, find_mentions
from askwhy_server.reference_models.neural_programmer.network import Selections
from askwhy_server.reference_models.neural_programmer.operators import (
    Operator,
    Step,
    execute_program,
)
from askwhy_server.reference_models.neural_programmer.search import (
    END_NODE,
    START_NODE,
    search_programs,
)
from askwhy_server.reference_models.neural_programmer.soft_execution import (
    TableBatch,
    compute_soft_loss,
    execute_soft_program,
)
from askwhy_server.reference_models.neural_programmer.table import IndexedTable

COLUMNS = ["Bridge", "River", "Opened", "Length"]
ROWS = [
    ["Kell", "Orn", "2 May 1911", "1,200 m"],
    ["New Kell", "Tamar", "June 1924", "340 m"],
    ["Voss Gate", "Orn", "1924-12-01", "n/a"],
    ["Brandt", "Lune", "3 Jan 1950", "1,200 m"],
    ["Total", "", "", "2,740 m"],
]
TABLE = IndexedTable(ParsedTable(COLUMNS, ROWS))
SMALL_TABLE = IndexedTable(ParsedTable(["A", "B"], [["x", "(3)"], ["y", "2"]]))


def parse_program(text):
    """Parse steps such as "max:Length print:Bridge", left-padded with resets."""
    parts = [part.partition(":") for part in text.split()]
    steps = [
        Step(Operator[name.upper()], COLUMNS.index(column or "Bridge")) for name, _, column in parts
    ]
    return [Step(Operator.RESET)] * (4 - len(steps)) + steps


def build_one_hot_selections(steps):
    """Return selections that assign probability 1 to `steps`."""
    operators, columns = torch.full((1, 4, 15), -1e4), torch.full((1, 4, len(COLUMNS)), -1e4)
    pivots = torch.full((1, 4, MAX_PIVOTS), -1e4)
    pivots[..., 0] = 0
    for step_index, step in enumerate(steps):
        operators[0, step_index, step.operator] = columns[0, step_index, step.column] = 0
    return Selections(operators, columns, pivots)


@pytest.mark.parametrize(
    ("question", "text", "answer"),
    [
        ("", "count", "4"),
        ("", "first print:Bridge", "Kell"),
        ("", "last print:Bridge", "Brandt"),
        ("", "max:Length print:Bridge", "Kell"),
        ("", "min:Length print:Bridge", "New Kell"),
        ("", "max:Opened prev print:Bridge", "Voss Gate"),
        ("", "max:River print:Bridge", ""),
        ("", "mfe:River print:River", "Orn"),
        ("", "mfe:Bridge count", "0"),
        ("over the orn", "select:River print:Bridge", "Kell | Voss Gate"),
        ("over the orn", "select:River last next print:Bridge", "Brandt"),
        ("after brandt", "select:Bridge next print:Bridge", ""),
        ("kell", "select:Bridge print:River", "Orn"),
        ("new kell", "select:Bridge print:River", "Tamar"),
        ("brandt or voss", "select:Bridge min:Opened print:Bridge", "Voss Gate"),
        ("in total", "select:Bridge print:Length", "2,740 m"),
        ("on 12/1/1924", "select:Opened print:Bridge", "Voss Gate"),
        ("in 1924", "select:Opened count", "2"),
        ("of 1200 metres", "select:Length count", "2"),
        ("340", "greater:Length count", "2"),
        ("340", "geq:Length count", "3"),
        ("340", "lesser:Length count", "0"),
        ("340", "leq:Length count", "1"),
        ("no number", "geq:Length count", "0"),
        ("1924", "greater:Opened print:Bridge", "Brandt"),
        ("1924", "leq:Opened count", "3"),
        ("June 1924", "greater:Opened print:Bridge", "Voss Gate | Brandt"),
        ("2 May", "lesser:Opened print:Bridge", "Brandt"),
        ("340", "select:River greater:Length count", "2"),
    ],
)
def test_program_execution_returns_expected_answer(question, text, answer):
    assert (
        format_items(execute_program(parse_program(text), TABLE, find_mentions(question, TABLE)))
        == answer
    )


def test_parenthesized_number_is_negative():
    assert SMALL_TABLE.columns[1].values.tolist() == [-3, 2]


def test_detached_signs_are_negative_and_division_error_is_nan():
    cells = {"1,120.50-": -1120.5, "-USD 5": -5, "(R$ 7)": -7, "USA (2)": 2, "1990-": 1990}
    (column,) = IndexedTable(ParsedTable(["A"], [[cell] for cell in (*cells, "#DIV/0!")])).columns
    assert column.values.tolist() == pytest.approx([*cells.values(), math.nan], nan_ok=True)


def test_row_named_total_without_a_sum_is_data():
    rows = [[name] for name in ("Orn", "Total", "Kell", "Voss", "Lune")]
    assert IndexedTable(ParsedTable(["Firm"], rows)).data_rows == (0, 1, 2, 3, 4)


def test_column_names_match_exactly_or_by_stem():
    mentions = find_mentions("Which bridges had an opening?", TABLE)
    assert mentions.name_terms == [{1}, set(), {4}, set()]
    assert mentions.name_features[:, 0].tolist() == [1, 0, 0, 0]


def test_effect_mask_starts_at_last_whole_table_selection():
    mask = compute_effect_mask(parse_program("max:Length geq:Length first print:River")).astype(int)
    assert mask.tolist() == [[0, 0, 0], [1, 1, 1], [1, 0, 0], [1, 1, 0]]


def build_step_strategy(operators):
    return st.builds(Step, st.sampled_from(operators), st.integers(0, 3), st.just(0))


ROW_STEP = build_step_strategy(list(Operator)[: Operator.COUNT])
PROGRAMS = st.tuples(
    ROW_STEP, ROW_STEP, ROW_STEP, build_step_strategy([Operator.COUNT, Operator.PRINT])
)
MENTIONS = find_mentions("Is the total over the Orn above 340?", TABLE)


@settings(max_examples=200)
@given(PROGRAMS)
def test_soft_execution_equals_exact_execution_for_one_hot_selections(steps):
    tables = TableBatch.from_examples([(TABLE, MENTIONS, [])])
    count, print_probs = execute_soft_program(build_one_hot_selections(steps), tables)
    if steps[-1].operator is Operator.COUNT:
        assert float(count) == pytest.approx(
            int(execute_program(steps, TABLE, MENTIONS)[0]), abs=1e-3
        )
    else:
        cells = [ROWS[row][column] for column, row in (print_probs[0] > 0.5).nonzero().tolist()]
        assert list(dict.fromkeys(filter(None, cells))) == execute_program(steps, TABLE, MENTIONS)


@pytest.mark.parametrize(
    ("text", "answer", "loss"),
    [
        ("min:Length print:Bridge", "New Kell", 0),
        ("mfe:River print:River", "Orn", 0),
        ("count", "4", 0),
        ("count", "2", 2**2 / 2 / 5),
    ],
)
def test_soft_loss_is_unchanged_by_batching_with_a_smaller_table(text, answer, loss):
    examples = [
        (TABLE, MENTIONS, parse_items(answer)),
        (SMALL_TABLE, find_mentions("", SMALL_TABLE), parse_items("x")),
    ]
    selections = Selections(
        *map(torch.cat, zip(*[build_one_hot_selections(parse_program(text))] * 2, strict=True))
    )
    assert compute_soft_loss(selections, TableBatch.from_examples(examples))[0] == pytest.approx(
        loss, 1e-3, 1e-3
    )


def test_mixed_operators_give_fractional_print_probabilities_and_loss():
    selections = build_one_hot_selections(parse_program("first print:Bridge"))
    selections.operators[0, 2, [Operator.FIRST, Operator.LAST]] = torch.tensor([0.3, 0.7]).log()
    tables = TableBatch.from_examples([(TABLE, MENTIONS, parse_items("Brandt"))])
    print_probs = execute_soft_program(selections, tables)[1][0, 0].tolist()
    assert print_probs == pytest.approx([0.3, 0, 0, 0.7, 0], abs=1e-5)
    assert compute_soft_loss(selections, tables) == pytest.approx(
        50 / 20 * -2 * math.log(0.7), 1e-4
    )


def enumerate_paths(edges, node=START_NODE):
    if node == END_NODE:
        return [[]]
    return [
        [edge.step, *suffix]
        for edge in edges
        if edge.source == node
        for suffix in enumerate_paths(edges, edge.target)
    ]


@pytest.mark.parametrize("answer", ["Brandt", "Kell | Voss Gate", "2", "Orn", "2,740 m"])
def test_search_finds_correct_programs_and_likelihood_sums_their_probabilities(answer):
    edges = search_programs(TABLE, MENTIONS, parse_items(answer))
    programs = enumerate_paths(edges)
    assert programs
    assert all(
        compute_denotation_accuracy(format_items(execute_program(steps, TABLE, MENTIONS)), [answer])
        for steps in programs
    )

    torch.manual_seed(0)
    shapes = (2, 4, 15), (2, 4, len(COLUMNS)), (2, 4, MAX_PIVOTS)
    selections = Selections(*(torch.randn(shape).log_softmax(2) for shape in shapes))
    log_probs = SelectionLogProbs(*(part[1].numpy() for part in selections))

    def compute_probability(steps):
        return math.prod(
            np.exp(log_probs.get_step_log_probs(step_index, step))[
                compute_effect_mask([step])[0]
            ].prod()
            for step_index, step in enumerate(steps)
        )

    graphs = GraphBatch.from_graphs(
        [encode_graph(search_programs(TABLE, MENTIONS, parse_items("4"))), encode_graph(edges)]
    )
    assert compute_likelihood(selections, graphs)[1] == pytest.approx(
        sum(map(compute_probability, programs)), 1e-4
    )
    assert compute_probability(decode_best_path(log_probs, edges)) == pytest.approx(
        max(map(compute_probability, programs))
    )


def test_search_finds_every_printable_answer():
    steps = [
        Step(operator, column)
        for operator in list(Operator)[:13]
        for column in range(4 if operator.reads_column else 1)
    ]
    answers = {
        format_items(execute_program([*prefix, Step(Operator.PRINT, 0)], TABLE, MENTIONS))
        for prefix in itertools.product(steps, steps[-12:], steps[-12:])
    }
    assert len(answers) > 8
    assert all(search_programs(TABLE, MENTIONS, parse_items(answer)) for answer in answers - {""})
    assert not search_programs(TABLE, MENTIONS, parse_items("Kell | Orn"))


@pytest.mark.parametrize("name", ["Version", "Python"])
@pytest.mark.parametrize("prefix", ["", "v"])
@pytest.mark.parametrize(
    ("question", "operator", "expected"),
    [
        ("3.10", Operator.SELECT, ["c"]),
        ("3.1", Operator.SELECT, ["e"]),
        ("3.9", Operator.GREATER, ["c", "d"]),
        ("", Operator.MAX, ["d"]),
    ],
)
def test_versions_match_and_sort_by_component(name, prefix, question, operator, expected):
    versions = {"3.8": "a", "3.9": "b", "3.10": "c", "3.11": "d", "3.1": "e"}
    rows = [[prefix + version, codename] for version, codename in versions.items()]
    table = IndexedTable(ParsedTable([name, "Codename"], rows))
    steps = [Step(operator, 0), Step(Operator.PRINT, 1)]
    assert execute_program(steps, table, find_mentions(question, table)) == expected


def test_price_keeps_its_decimal_meaning_beside_a_version_column():
    rows = [["3.1", "3.10"], ["3.10", "4.50"], ["3.2", "4.25"]]
    table = IndexedTable(ParsedTable(["Version", "Price"], rows))
    assert find_mentions("3.10", table).rows == [(1,), (0,)]
    assert table.columns[1].values.tolist() == [3.1, 4.5, 4.25]


def test_group_name_of_a_pivot_table_is_copied_to_its_rows():
    text = "North,a,5\n,b,7\nNorth Total,,12\nSouth,c,4\n,d,9\nSouth Total,,13"
    table = IndexedTable(ParsedTable(list("ABC"), [line.split(",") for line in text.split("\n")]))
    assert [table.rows[row][0] for row in table.data_rows] == ["North", "North", "South", "South"]
