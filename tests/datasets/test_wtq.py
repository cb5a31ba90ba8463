import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

from askwhy_server.context.tables import ParsedTable, read_table
from askwhy_server.datasets import METRICS, read_dataset
from askwhy_server.datasets.metrics.denotations import format_items, split_items

WTQ_METRIC = METRICS["wtq"]
HEADER = "id\tutterance\tcontext\ttargetValue\n"


@pytest.fixture
def write_file(tmp_path):
    def write_text(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        return tmp_path / name

    write_text("csv/200-csv/1.csv", '"Song","","Song"\n"\\"Orn\\"\nlive","a\\\\b","1,200"\n')
    return write_text


def test_questions_answers_and_tables_are_unescaped(write_file):
    line = 'q-1\t"orn" or\\nkell?\tcsv/200-csv/1.csv\tA\\pB|C\\\\n\n'
    dataset = read_dataset(write_file("data/dev.tsv", HEADER + line))
    (example,) = dataset.examples
    assert (dataset.metric.name, example.id, example.question) == ("wtq", "q-1", '"orn" or\nkell?')
    assert [split_items(answer) for answer in example.answers] == [["A|B", "C\\n"]]
    table = ParsedTable(["Song", "", "Song"], [['"Orn"\nlive', "a\\b", "1,200"]])
    assert read_table(example.load_context().table) == table


def test_invalid_lines_are_reported_and_skipped(write_file):
    lines = "q-1\twho?\nq-2\twho?\tcsv/200-csv/9.csv\tA\nq-3\twho?\tcsv/200-csv/1.csv\tA\n"
    dataset = read_dataset(write_file("data/dev.tsv", HEADER + lines))
    assert [example.id for example in dataset.examples] == ["q-3"]
    assert dataset.problems[0] == "line 2: expected 4 tab-separated fields"
    assert dataset.problems[1].startswith("line 3: there is no table file")


def test_tagged_file_adds_canonical_answers(write_file):
    data_path = write_file("data/dev.tsv", HEADER + "q-1\thow long?\tcsv/200-csv/1.csv\t17 years\n")
    assert WTQ_METRIC.score("17", read_dataset(data_path).examples[0].answers) == 0
    write_file("tagged/data/training.tagged", "id\ttargetValue\ttargetCanon\nq-1\t17 years\t17.0\n")
    gold_answers = read_dataset(data_path).examples[0].answers
    assert [WTQ_METRIC.score(answer, gold_answers) for answer in ("17", "17 years", "18")] == [
        1,
        1,
        0,
    ]


def test_compressed_files_with_uppercase_names_parse_identically(write_file, tmp_path):
    write_file("data/dev.tsv", HEADER + "q-1\thow long?\tcsv/200-csv/1.csv\t17 years\n")
    write_file("tagged/data/training.tagged", "id\ttargetValue\ttargetCanon\nq-1\t17 years\t17.0\n")
    (uncompressed_example,) = read_dataset(tmp_path / "data/dev.tsv").examples
    for file in list(tmp_path.glob("*/**/*.*")):
        copy_path = tmp_path / "copy" / f"{file.relative_to(tmp_path)}.gz".upper()
        copy_path.parent.mkdir(parents=True)
        copy_path.write_bytes(gzip.compress(file.read_bytes()))
    (compressed_example,) = read_dataset(tmp_path / "copy/DATA/DEV.TSV.GZ").examples
    assert (compressed_example.answers, compressed_example.load_context()) == (
        ("17 years", "17.0"),
        uncompressed_example.load_context(),
    )


@pytest.mark.parametrize(
    ("answer", "gold_answer", "is_correct"),
    [
        ("Peru | Chile", "chile | peru", True),
        ("Peru | Chile | peru", "Chile | Peru", True),
        ("Peru", "Chile | Peru", False),
        ("Peru | Chile", "Peru", False),
        ("Chile, Peru", "Chile | Peru", False),
        ("2.0000001", "2", True),
        ("2.001", "2", False),
        ("2 | 2.0", "2", True),
        ("1200", "1,200", False),
        ("2010-5-03", "2010-05-3", True),
        ("2010-05-xx", "2010-05-01", False),
        ("2010-xx-xx", "2010", True),
        ("Málaga  CF.", "malaga cf", True),
        ("1999–2000", "1999-2000", True),
        ("“Kell” (live)[2]†", "Kell", True),
        ("Kell (north) bridge", "Kell bridge", False),
        ("(north)", "(south)", False),
        ("[a]", "[b]", False),
        ("The Kell", "Kell", False),
        ("", "Kell", False),
    ],
)
def test_answers_are_matched_by_the_official_rules(answer, gold_answer, is_correct):
    assert WTQ_METRIC.score(answer, [gold_answer]) == is_correct


@given(st.lists(st.text("a|\\ ,p").map(str.strip).filter(bool), max_size=4))
def test_split_items_inverts_format_items(items):
    assert split_items(format_items(items)) == items


def test_accuracy_metric_splits_items_at_vertical_bars():
    assert METRICS["accuracy"].score("Peru | Chile", ["Chile, Peru"]) == 1
