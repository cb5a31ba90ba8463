import csv
import io
import json

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from askwhy.errors import InvalidInput
from askwhy_server.datasets import Example, read_dataset

ROW = {"id": "a", "question": "Who?", "passage": "Voss, then Lee.", "answers": ["Voss"]}
EXAMPLE = Example("a", "Who?", ("Voss",), "Voss, then Lee.")


@pytest.fixture(scope="module")
def load_dataset(tmp_path_factory):
    data_directory = tmp_path_factory.mktemp("data")
    (data_directory / "files").mkdir()
    (data_directory / "files/a.png").write_bytes(b"pixels")
    (data_directory / "files/a.csv").write_bytes(b"a,b\n1,2")

    def write_and_read(name, content):
        (data_directory / name).write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        return read_dataset(data_directory / name)

    return write_and_read


def format_json_lines(*rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def format_csv(*rows):
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("q.jsonl", "\ufeff\r\n" + format_json_lines(ROW | {"notes": {"x": 1}})),
        ("q.json", json.dumps([ROW], indent=2)),
        ("q.json", json.dumps({"data": [ROW]})),
        ("q.txt", format_json_lines(ROW)),
        ("q.csv", 'id,question,passage,answers\na,Who?,"Voss, then Lee.",Voss'),
        (
            "q.csv",
            "\ufeffSet 1, May\n\n ID ;QUESTION;Context;Answer\n;;\na;Who?;Voss, then Lee.;Voss",
        ),
        ("q.tsv", "id\tquestion\tpassage\tanswers.text\na\tWho?\tVoss, then Lee.\t['Voss']\n"),
    ],
)
def test_all_file_formats_parse_to_same_example(load_dataset, name, text):
    dataset = load_dataset(name, text)
    assert (dataset.examples, dataset.problems) == ([EXAMPLE], [])


def test_concatenated_indented_json_records_are_parsed(load_dataset):
    dataset = load_dataset("q.json", f"{json.dumps(ROW, indent=2)}\n" * 2)
    assert [example.id for example in dataset.examples] == ["a", "a#9"]


def test_workbook_sheet_with_question_header_is_selected(load_dataset):
    workbook, file = openpyxl.Workbook(), io.BytesIO()
    workbook.active.append(["Notes", "for later"])
    questions_sheet = workbook.create_sheet()
    for row in ["Set 1"], ["Question", "Passage", "Answer"], ["When?", "In 1911.", 1911]:
        questions_sheet.append(row)
    workbook.save(file)
    expected = Example("line-3", "When?", ("1911",), "In 1911.")
    assert load_dataset("q.xlsx", file.getvalue()).examples == [expected]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("Voss", ("Voss",)),
        (0, ("0",)),
        (["Voss", 1.5], ("Voss", "1.5")),
        ({"text": ["Voss", "Lee"], "answer_start": [0, 11]}, ("Voss", "Lee")),
        ([{"text": "Voss", "answer_start": 0}], ("Voss",)),
        ({"text": [], "answer_start": []}, ()),
        ([], ()),
        (None, None),
        ("", None),
    ],
)
def test_answers_parse_identically_from_json_and_csv(load_dataset, value, expected):
    json_dataset = load_dataset("q.jsonl", format_json_lines(ROW | {"answers": value}))
    csv_dataset = load_dataset(
        "q.csv", format_csv(["question", "passage", "answers"], ["Who?", "P", value])
    )
    assert json_dataset.examples[0].answers == csv_dataset.examples[0].answers == expected


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("['Voss' \"O'Lee\"]", ("Voss", "O'Lee")),
        ("{'text': array(['a]', 'b'], dtype=object), 'answer_start': array([0, 1])}", ("a]", "b")),
        ("[sic]", ("[sic]",)),
        ("Voss, Lee", ("Voss, Lee",)),
    ],
)
def test_list_repr_is_parsed_and_other_text_is_unchanged(load_dataset, cell, expected):
    dataset = load_dataset(
        "q.csv", format_csv(["question", "passage", "answers"], ["Who?", "P", cell])
    )
    assert dataset.examples[0].answers == expected


@pytest.mark.parametrize(
    ("invalid_line", "cause"),
    [
        ('{"question": "Who?", "passage": \n', "not valid JSON"),
        ("[1]\n", "not a JSON object"),
        ('{"question": "\\ud800", "passage": "P"}\n', "surrogate"),
        (format_json_lines({"passage": "P"}), "no field 'question'"),
        (format_json_lines(ROW | {"question": "x" * 2001}), "the limit is 2,000"),
        (format_json_lines(ROW | {"question": ["Who?"]}), "question must be text"),
        (format_json_lines(ROW | {"passage": " "}), "no passage, documents, table or image"),
        (format_json_lines(ROW | {"image": "files/a.png"}), "passage and image"),
        (format_json_lines(ROW | {"answers": {"x": 1}}), "answers must be"),
        (format_json_lines(ROW | {"metric": "bleu"}), "unknown metric 'bleu'"),
        (format_json_lines({"question": "Who?", "image": "missing.png"}), "no image file"),
        (format_json_lines({"question": "Who?", "table": "a,b\n" * 999}), "no table file"),
    ],
    ids=lambda text: repr(text[:30]),
)
def test_invalid_row_is_reported_and_skipped(load_dataset, invalid_line, cause):
    dataset = load_dataset(
        "q.jsonl", format_json_lines(ROW) + invalid_line + format_json_lines(ROW | {"id": "b"})
    )
    [error] = dataset.problems
    assert error.startswith("line 2: ")
    assert cause in error
    assert "\n" not in error
    assert [example.id for example in dataset.examples] == ["a", "b"]


def test_parsing_resumes_after_unclosed_quote(load_dataset):
    dataset = load_dataset(
        "q.csv", 'question,passage\nA?,"two\nlines"\nB?,"open\nC?,P\nD?,a, b\nE?,"P"\n'
    )
    assert [example.id for example in dataset.examples] == ["line-2", "line-5", "line-7"]
    assert [error.partition(":")[0] for error in dataset.problems] == ["line 4", "line 6"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("prompt,passage\nWho?,P", "no column 'question'; found 'prompt', 'passage'"),
        ("question,body\nWho?,P", "no column 'passage', 'documents', 'table' or 'image'"),
        ("question,passage,Question\nA,B,C", "two columns named 'question'"),
        ("question,passage\n,P", "no row is usable; line 2: question is empty"),
        ("", "contains no questions"),
    ],
)
def test_file_without_valid_rows_is_rejected(load_dataset, text, cause):
    with pytest.raises(InvalidInput, match=f"q.csv: .*{cause}"):
        load_dataset("q.csv", text)


def test_context_paths_are_relative_to_data_file(load_dataset):
    rows = {"question": "A?", "image": "files\\a.png"}, {"question": "B?", "table": "files/a.csv"}
    image, table = load_dataset("q.jsonl", format_json_lines(*rows)).examples
    assert image.load_context().image == b"pixels"
    assert table.load_context().table.file == b"a,b\n1,2"


@pytest.mark.parametrize(
    ("fields", "expected_metric"),
    [
        ({"passage": "P"}, "f1"),
        ({"passage": "P", "metric": "Accuracy"}, "accuracy"),
        ({"table": "files/a.csv", "answers": "1"}, "accuracy"),
        ({"image": "files/a.png", "answers": ["red"] * 9}, "accuracy"),
        ({"image": "files/a.png", "answers": ["red"] * 10}, "vqa"),
    ],
)
def test_default_metric_depends_on_context_and_answer_count(load_dataset, fields, expected_metric):
    assert (
        load_dataset("q.jsonl", format_json_lines({"question": "Who?"} | fields)).metric.name
        == expected_metric
    )


def test_row_with_conflicting_metric_is_skipped(load_dataset):
    dataset = load_dataset(
        "q.jsonl", format_json_lines(ROW | {"metric": "f1"}, ROW | {"metric": "vqa"})
    )
    assert [error.partition(":")[0] for error in dataset.problems] == ["line 2"]


def test_passage_longer_than_default_csv_field_limit_is_read(load_dataset):
    passage = "It was mild, again. " * 20_000 + "End."
    dataset = load_dataset("q.csv", format_csv(["question", "passage"], ["Who?", passage]))
    assert dataset.examples[0].passage == passage


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["", "a", "a#2", "a#3", "line-1", "line-2"]), min_size=1))
def test_example_ids_are_unique(load_dataset, ids):
    dataset = load_dataset("q.jsonl", format_json_lines(*(ROW | {"id": row_id} for row_id in ids)))
    assert len({example.id for example in dataset.examples}) == len(ids)


@settings(derandomize=True, deadline=None)
@given(st.text(' ,;"\\\n\t\u2028\x85aé{}').filter(str.strip))
def test_passage_round_trips_through_json_and_csv(load_dataset, text):
    json_dataset = load_dataset("q.jsonl", format_json_lines(ROW, ROW | {"passage": text}))
    csv_dataset = load_dataset("q.csv", format_csv(["question", "passage"], ["Who?", text]))
    assert json_dataset.examples[1].passage == text
    assert csv_dataset.examples[0].passage == text.strip()
