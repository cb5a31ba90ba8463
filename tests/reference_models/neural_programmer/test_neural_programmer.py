"""Tests the bundled network through the services, and training end to end."""

import csv
import io
import json
import math
import random
from pathlib import Path

import openpyxl
import pytest
from msgspec.structs import replace

from askwhy import InvalidInput
from askwhy.channel import open_channel
from askwhy.requests import make_context
from askwhy.v1.attribution_pb2 import ExplainRequest
from askwhy.v1.attribution_pb2_grpc import AttributionServiceStub
from askwhy_server import local
from askwhy_server.attribution.model_checks import run_model_checks
from askwhy_server.reference_models.neural_programmer.training import PRESETS
from askwhy_server.reference_models.training import train_network
from askwhy_server.training.task import TrainingJob

MEDALS = Path(__file__).parents[3] / "examples" / "medals.csv"
MOST_GOLD = "Which nation won the most gold?"
SHOPS = """Shop,City,Opened,Sales,Rating
Alder,Oslo,2019-03-04,1250,4.5
Birch,Lima,2021-11-02,980,3.25
Cedar,Oslo,2018-07-25,1430000,4.75
Dogwood,Pune,2021-02-11,12500,10.125
"""
GERMAN = """\ufeffSales report;;;;
;;;;
Shop;City;Opened;Sales;Rating
Alder;Oslo;04.03.2019;1.250 €;4,5

Birch;Lima;02.11.2021;980 €;3,25
Cedar;Oslo;25.07.2018;1.430.000 €;4,75
Dogwood;Pune;11.02.2021;12.500 €;10,125
"""
AMERICAN = """Shop\tCity\tOpened\tSales\tRating\t
Alder\tOslo\t3/4/19\t$1,250.00\t4.5\t
Birch\tLima\t11/2/21\t$980.00\t3.25\t
Cedar\tOslo\t7/25/18\t$1,430,000.00\t4.75\t
Dogwood\tPune\t2/11/21\t$12,500.00\t10.125\t
"""
ANNOTATED = SHOPS.replace("Alder", ",,,EUR,stars\nAlder") + "All shops,,,1444730,\nSource: tills\n"
SHOP_ANSWERS = {
    "Which shop has the highest sales?": "Cedar",
    "Which shop has the lowest sales?": "Birch",
    "Which shop has the highest rating?": "Dogwood",
    "Which shop opened on March 4, 2019?": "Alder",
    "How many shops opened after 2019?": "2",
    "How many shops have sales of more than 1,000?": "3",
    "Which shops are in Oslo?": "Alder | Cedar",
}


@pytest.fixture(scope="module")
def client():
    with local(device="cpu") as client:
        yield client


def convert_to_workbook(text):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for row in csv.reader(text.splitlines()):
        book.active.append(
            [float(cell) if cell.replace(".", "").isdigit() else cell for cell in row]
        )
    book.save(file)
    return file.getvalue()


def sum_scores(target):
    return sum(feature.score for feature in (*target.words, *target.markers))


def test_default_table_model_answers_lookup_and_count_questions(client):
    expected = {
        MOST_GOLD: "Norway",
        "Which nation won the most bronze medals?": "Canada",
        "Which country won the fewest silver medals?": "Italy",
        "How many silver medals did Japan win?": "6",
        "How many nations won more than 8 gold medals?": "3",
        "Which nation is listed after Italy?": "Japan",
        "Which nation is listed last?": "New Zealand",
        "Who won more bronze medals, Italy or Japan?": "Italy",
    }
    answers = [
        prediction.answer for prediction in client.predict_many(list(expected), table=MEDALS)
    ]
    assert dict(zip(expected, answers, strict=True)) == expected


def test_attributions_are_complete_for_answer_and_eight_selections(client):
    explanation = client.explain("How many nations won more than 8 gold medals?", table=MEDALS)
    names = [f"{kind} {step}" for step in "1234" for kind in ("operator", "column")]
    assert [step.name for step in explanation.steps] == names
    operator, column, count, unused_column = explanation.steps[4:]
    assert (operator.value, operator.detail, column.value) == ("greater", "8", "Gold")
    assert count.value == "count"
    assert [step.affects_answer for step in explanation.steps] == [False] * 4 + [True] * 3 + [False]
    assert [marker.label for marker in unused_column.markers] == [
        "tm",
        "cm",
        "tm_token",
        "cm_token",
    ]
    assert explanation.probability == pytest.approx(
        math.prod(step.probability for step in explanation.steps if step.affects_answer)
    )
    assert explanation.converged
    assert next(word for word in explanation.words if word.text == "8").score != 0
    for target in (explanation, *explanation.steps):
        assert sum_scores(target) == pytest.approx(
            target.probability - target.baseline_probability, abs=1e-4
        )


def test_adaptive_scores_match_dense_integration_for_every_target(client):
    adaptive, dense = (
        client.explain(MOST_GOLD, table=MEDALS, steps=steps) for steps in (None, 200)
    )
    for target, reference in zip((adaptive, *adaptive.steps), (dense, *dense.steps), strict=True):
        pairs = zip(
            (*target.words, *target.markers), (*reference.words, *reference.markers), strict=True
        )
        errors, magnitudes = zip(
            *(
                (abs(actual.score - expected.score), abs(expected.score))
                for actual, expected in pairs
            ),
            strict=True,
        )
        assert sum(errors) <= 0.02 * max(sum(magnitudes), 0.01)


def test_baseline_depends_only_on_question_length(client):
    first = client.explain("How many silver medals did Japan win?", table=MEDALS)
    second = client.explain("Which nation is listed just after Italy?", table=MEDALS)
    assert first.baseline_answer == second.baseline_answer
    assert [step.baseline_value for step in first.steps] == [
        step.baseline_value for step in second.steps
    ]


def test_default_program_is_attributed_to_column_names(client):
    request = ExplainRequest(context=make_context(table=MEDALS), default_program=True)
    with open_channel(client.address, client.credentials) as channel:
        explanation = AttributionServiceStub(channel).Explain(request).explanation
    names = ["Rank", "Nation", "Gold", "Silver", "Bronze", "Total"]
    assert [marker.label for marker in explanation.steps[7].markers] == names
    assert all(marker.score != 0 for marker in explanation.steps[7].markers)
    assert sum_scores(explanation) == pytest.approx(
        explanation.probability - explanation.baseline_probability, abs=1e-4
    )


def test_given_answer_is_explained_by_its_most_probable_program(client):
    explanation = client.explain(MOST_GOLD, table=MEDALS, answer="new zealand", verify=True)
    assert explanation.answer == "New Zealand"
    assert 0 < explanation.probability < 0.2
    assert [step.value for step in explanation.steps[6:]] == ["print", "Nation"]
    with pytest.raises(InvalidInput, match="no program of four steps gives that answer"):
        client.explain(MOST_GOLD, table=MEDALS, answer="Atlantis")


def test_model_checks_pass_for_bundled_model(client):
    questions = [MOST_GOLD, "How many?", "Is Italy or Japan above 3 in the silver column?"]
    checks = run_model_checks(client, make_context(table=MEDALS), questions)
    assert [check for check in checks if check.fix] == []


@pytest.mark.parametrize(
    "table", [SHOPS, GERMAN, AMERICAN, ANNOTATED, convert_to_workbook(SHOPS)], ids=range(5)
)
def test_answers_are_independent_of_file_format_and_locale(client, table):
    data = table if isinstance(table, bytes) else table.encode()
    answers = [
        prediction.answer for prediction in client.predict_many(list(SHOP_ANSWERS), table=data)
    ]
    assert answers == list(SHOP_ANSWERS.values())


REGIONS = """Region,Shop,Opened,Sales
North,Alder,2019-02-04,1250
North,Birch,2021-10-22,980
South,Cedar,2018-07-25,1430
South,Dogwood,2021-03-11,720
"""
PIVOT = """Region,Shop,Opened,Sales
North,Alder,Q1 2019,1250
,Birch,Q4 2021,980
North Total,,,2230
South,Cedar,Q3 2018,1430
,Dogwood,Q1 2021,720
South Total,,,2150
Grand Total,,,4380
"""
PAGES = """Region,Shop,Opened,Sales
North,,,2230
North,Alder,4 février 2019,1250
North,Birch,22 octobre 2021,980
Region,Shop,Opened,Sales
South,,,2150
South,Cedar,25 juillet 2018,1430
South,Dogwood,11 mars 2021,720
"""


@pytest.mark.parametrize(
    "table",
    [REGIONS.encode(), PIVOT.encode(), PAGES.encode(), list(csv.reader(PAGES.splitlines()))],
    ids=range(4),
)
def test_subtotals_page_breaks_and_date_formats_do_not_change_answers(client, table):
    expected = {
        "How many shops are there?": "4",
        "Which shop has the highest sales?": "Cedar",
        "How many shops are in the North?": "2",
        "Which shop is listed after Birch?": "Cedar",
        "How many shops opened after 2019?": "2",
        "How many shops opened after Q1 2021?": "1",
        "Which shop opened in the first quarter of 2021?": "Dogwood",
    }
    answers = [prediction.answer for prediction in client.predict_many(list(expected), table=table)]
    assert dict(zip(expected, answers, strict=True)) == expected


NUMBERED = "Quarter,Sales\n1,500\n2,720\n3,610\n4,980"
DATED = "Quarter,Scorer,Date\n1st,Ames,2019-07-01\n2nd,Boyd,2019-07-01\n3rd,Cole,2019-11-01"


@pytest.mark.parametrize(
    ("table", "question", "answer"),
    [
        (NUMBERED, "What were the sales in quarter 3?", "610"),
        (NUMBERED, "What were the sales in the 2nd quarter?", "720"),
        (DATED, "Who was the scorer in the 3rd quarter?", "Cole"),
        ("Model,Price\nAudi Q3,38500\nAudi A4,41200", "What is the price of the Audi Q3?", "38500"),
        ("Climb,Days\nK2 1954,61\nEverest 1953,47\nLhotse 1956,38", "How many days for K2?", "61"),
        ("Shop,Peak\nAlder,1200 (Q1)\nBirch,300 (Q4)", "Which shop has the highest peak?", "Alder"),
        ("No,Mail,Fax\n1,Mail,\n2,Mail,Fax\n3,,Fax", "How many rows are there in total?", "3"),
    ],
)
def test_cells_resembling_quarters_or_headers_are_data(client, table, question, answer):
    assert client.predict(question, table=table.encode()).answer == answer


@pytest.mark.parametrize(
    ("table", "question", "expected"),
    [
        (
            "Day,Kind,Seconds\n2017-08-21,Total,160\n2019-12-26,Annular,120",
            "Which day has the most seconds?",
            "2017-08-21",
        ),
        (
            "Firm,Revenue\nOrn,180\nKell,150\nTotal,200",
            "Which firm has the highest revenue?",
            "Total",
        ),
        (
            "Firm,Revenue\nOrn,180\nKell,150\nTotal,330",
            "Which firm has the highest revenue?",
            "Orn",
        ),
        (
            "Task,Owner\nPaint wall,Ann\nFix door,Bob\nPrinted flyers,",
            "How many tasks are there?",
            "3",
        ),
        (
            "Version,Codename\n3.1,elm\n3.10,fir\n3.9,oak",
            "What is the codename of version 3.10?",
            "fir",
        ),
    ],
)
def test_rows_and_versions_keep_their_meaning(client, table, question, expected):
    assert client.predict(question, table=table.encode()).answer == expected


def test_month_matches_in_english_and_in_the_table_language(client):
    table = "Shop,Januar,März,Mai\nAlder,9,1,2\nBirch,1,9,2\nCedar,1,2,9\n".encode()
    questions = [f"Which shop sold the most in {month}?" for month in ("March", "März", "May")]
    answers = [prediction.answer for prediction in client.predict_many(questions, table=table)]
    assert answers == ["Birch", "Birch", "Cedar"]


def test_ambiguous_column_is_rejected_only_if_the_answer_depends_on_it(client):
    table = b"Shop,Sales,Opened\nAlder,5,03/04/2020\nBirch,9,05/01/2020\nCedar,7,06/06/2018\n"
    assert client.explain("Which shop has the highest sales?", table=table).answer == "Birch"
    assert client.predict("How many shops opened after 2019?", table=table).answer == "2"
    with pytest.raises(InvalidInput, match="'Opened', 03/04/2020 could have the day or the month"):
        client.predict("Which shop opened on 1 May 2020?", table=table)


def test_serial_date_column_is_rejected_for_date_questions(client):
    table = b"Shop,Opened,Sales\nAlder,43528,5\nBirch,44502,9\nCedar,43306,7\n"
    assert client.predict("Which shop has the highest sales?", table=table).answer == "Birch"
    with pytest.raises(InvalidInput, match="'Opened', 43306 could be a date saved as a number"):
        client.predict("How many shops opened after 2019?", table=table)


def test_quarter_column_does_not_suppress_the_serial_date_error(client):
    table = b"Shop,Opened,Quarter\nAlder,43528,Q1 2019\nBirch,44502,Q4 2021\nElm,43306,Q3 2018\n"
    assert client.predict("Which shop opened in Q4 2021?", table=table).answer == "Birch"
    for question in ("How many shops opened after 2019?", "Which shop opened on 4 March 2019?"):
        with pytest.raises(InvalidInput, match="could be a date saved as a number"):
            client.predict(question, table=table)


def test_long_table_is_answered_and_table_over_row_limit_is_rejected(client):
    rows = [
        ["Shop", "Sales"],
        *([f"S{index}", index % 997] for index in range(4_999)),
        ["Zed", 1000],
    ]
    assert client.explain("Which shop has the highest sales?", table=rows).answer == "Zed"
    with pytest.raises(InvalidInput, match="more than 20,000 rows"):
        client.predict("Which shop has the highest sales?", table=rows * 5)


def test_multi_cell_answer_is_verified_by_its_program(client):
    rows = [
        ["Shop", "City"],
        *([f"Alder {index}", "Oslo"] for index in range(300)),
        ["Birch", "Lima"],
    ]
    explanation = client.explain("Which shops are in Oslo?", table=rows, verify=True)
    assert explanation.answer.count("|") == 299
    unchanged = [
        deletion for deletion in explanation.deletions if deletion.answer == explanation.answer
    ]
    assert unchanged and len(explanation.deletions) == 4
    for deletion in unchanged:
        assert deletion.probability == pytest.approx(
            client.predict(deletion.question, table=rows).probability, abs=1e-4
        )


def test_last_column_of_wide_table_is_selected(client):
    names = ["Shop", *(f"Part {index}" for index in range(58)), "Sales"]
    rows = [[shop, *[1] * 58, sales] for shop, sales in (("Alder", 5), ("Birch", 9), ("Cedar", 7))]
    explanation = client.explain("Which shop has the highest sales?", table=[names, *rows])
    assert (explanation.answer, explanation.steps[5].value) == ("Birch", "Sales")


@pytest.mark.parametrize("question", ["東京 🌉?", "1 2 3 4 5 6", "tm_token " * 200, "$", "the"])
def test_degenerate_questions_and_tables_give_valid_probabilities(client, question):
    for table in ([["", ""], ["", ""]], [["Total"], ["Total"]], [["a", "a"], ["1e+99", "|"]]):
        assert 0 < client.predict(question, table=table).probability <= 1


def build_score_table(scores):
    """Build a wide table: with few cells, the paper's lookup loss dominates its count loss."""
    rows = "".join(f"p{score}x,{score}{',-' * 30}\n" for score in scores)
    return f"Name,Score{',Note' * 30}\n{rows}"


@pytest.fixture
def dataset_path(tmp_path):
    """Write a dataset in which invented words mean max, min and count."""
    rng, lines = random.Random(0), []
    for index in range(30):
        scores = rng.sample(range(10, 99), rng.randint(3, 5))
        (tmp_path / f"{index}.csv").write_text(build_score_table(scores))
        answers = {"blick": f"p{max(scores)}x", "florp": f"p{min(scores)}x", "zim": len(scores)}
        lines += [
            json.dumps({"question": f"Say {word}", "table": f"{index}.csv", "answers": str(answer)})
            for word, answer in answers.items()
        ]
    (tmp_path / "questions.jsonl").write_text("\n".join(lines))
    return tmp_path / "questions.jsonl"


@pytest.mark.parametrize("preset", PRESETS)
def test_each_preset_learns_programs_from_answers(dataset_path, tmp_path, preset):
    settings = replace(
        PRESETS[preset],
        width=32,
        steps=150,
        batch=16,
        rate=0.01,
        word_dropout=0,
    )
    record = train_network(
        "neural-programmer", TrainingJob(dataset_path, tmp_path / "out"), settings, "cpu"
    )
    assert record.history[-1]["dev"] == {"accuracy": 100}
    with local(tmp_path / "out", device="cpu") as client:
        table = build_score_table([50, 90, 10, 60]).encode()
        answers = client.predict_many(["Say blick", "Say florp", "Say zim"], table=table)
    assert [prediction.answer for prediction in answers] == ["p90x", "p10x", "4"]


def test_training_rejects_data_that_no_program_answers(dataset_path, tmp_path):
    dataset_path.write_text('{"question": "Why?", "table": "0.csv", "answers": "because"}')
    with pytest.raises(InvalidInput, match="no program gives any of the answers"):
        train_network(
            "neural-programmer",
            TrainingJob(dataset_path, tmp_path / "out"),
            PRESETS["small"],
            "cpu",
        )
