import pytest
from hypothesis import given
from hypothesis import strategies as st

from askwhy import Client, InvalidInput
from askwhy.requests import make_context
from askwhy.v1.attack_pb2 import AttackPlan
from askwhy.v1.attribution_pb2 import Explanation
from askwhy_server import local
from askwhy_server.attack.perturbations.base import AttackInput
from askwhy_server.attack.perturbations.row_order import ROW_ORDER
from askwhy_server.context.tables import read_table
from tests.reporting import step_models

HEADER = ["Nation", "Gold"]


def generate_shuffles(rows, question="Who won?", seed=0):
    context = make_context(table=[HEADER, *rows])
    example = AttackInput(Explanation(question=question), context, [], AttackPlan(), seed=seed)
    return [
        [read_table(perturbation.context.table) for perturbation in pair]
        for pair in ROW_ORDER.perturb(example)
    ]


@given(st.lists(st.text('ab,"\n ', max_size=3), min_size=2, max_size=9), st.integers(0, 9))
def test_attack_permutes_rows_and_control_permutes_columns(names, seed):
    rows = [[name, str(index)] for index, name in enumerate(names)]
    pairs = generate_shuffles(rows, seed=seed)
    assert len(pairs) == 3 and pairs == generate_shuffles(rows, "Who lost?", seed)
    for shuffled, control in pairs:
        assert shuffled.columns == HEADER
        assert sorted(shuffled.rows) == sorted(rows) and shuffled.rows != rows
        assert (control.columns, control.rows) == (HEADER[::-1], [row[::-1] for row in rows])


@pytest.mark.parametrize("name", ["Total", "TOTALS:", "Grand total", "Total (3 nations)", "Sum"])
def test_total_row_remains_last(name):
    rows = [["Kell", "9"], ["Orn", "7"], [name, "16"]]
    assert all(
        shuffled.rows == [rows[1], rows[0], rows[2]] for shuffled, _ in generate_shuffles(rows)
    )
    assert generate_shuffles(rows[1:]) == []


def test_rows_are_shuffled_within_sections_between_totals():
    rows = [["Total", "20"], ["Kell", "9"], ["Orn", "7"], ["Subtotal", "16"]]
    rows += [["Voss", "3"], ["Lune", "1"], ["Subtotal", "4"], ["Source: the jury", ""]]
    expected = [rows[index] for index in (0, 2, 1, 3, 5, 4, 6, 7)]
    assert [shuffled.rows for shuffled, _ in generate_shuffles(rows)] == [expected] * 3


def test_shuffle_preserves_number_format_of_semicolon_csv():
    table = b"Shop;Sales\nAlder;1.255\nBirch;980\nCedar;40\n"
    with local(device="cpu") as client:
        question = "Which shop has the highest sales?"
        report = client.attack(question, table=table, gold="Alder", attacks="row-order")
    assert [trial.answer for trial in report.results[0].trials] == ["Alder"] * 3


@pytest.mark.parametrize(
    "question", ["Who is FIRST?", "Who came after Orn?", "Who is next-to-last?", "Wins in a row?"]
)
def test_order_dependent_question_is_skipped(question):
    assert generate_shuffles([["Kell", "9"], ["Orn", "7"]], question) == []


def test_attack_succeeds_only_on_order_sensitive_answer(cli, tmp_path):
    (table := tmp_path / "medals.csv").write_text(step_models.MEDALS_CSV)
    with (
        step_models.serve_adapter(step_models.TableProgramAdapter) as address,
        Client(address) as client,
    ):
        outcomes = [
            (report.original, report.results[0].broke, report.results[0].control_broke)
            for question in ("Who won most gold?", "Who is best in gold?")
            for report in [client.attack(question, table=table, gold="Kell", attacks="row-order")]
        ]
        output = cli("attack", "Who is best?", "--table", table, "--server", address).out
        with pytest.raises(InvalidInput, match="row-order is for tables, not passages"):
            client.attack("Who?", passage="Kell.", attacks="row-order")
    assert outcomes == [(1, False, False), (1, True, False)]
    assert "(rows shuffled) -> " in output


def test_audit_saves_shuffled_table_with_semicolon_delimiter(cli, tmp_path):
    (tmp_path / "medals.csv").write_text(step_models.MEDALS_CSV.replace(",", ";"))
    lines = (f"Who is best in {word} gold?,medals.csv,Kell\n" for word in "abcdefgh")
    (data := tmp_path / "questions.csv").write_text("question,table,answers\n" + "".join(lines))
    with step_models.serve_adapter(step_models.TableProgramAdapter) as address:
        cli("audit", data, "--out", tmp_path / "out", "--server", address, "--attack", "row-order")
    (saved_path,) = (tmp_path / "out" / "tables").iterdir()
    shuffled, original = (
        read_table(make_context(table=file).table) for file in (saved_path, tmp_path / "medals.csv")
    )
    assert shuffled.is_semicolon_separated and shuffled.rows != original.rows
    assert sorted(shuffled.rows) == sorted(original.rows)
