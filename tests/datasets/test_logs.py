import csv
import datetime
import gzip
import io
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from askwhy.errors import InvalidInput
from askwhy.v1.types_pb2 import CONTEXT_KIND_DOCUMENTS
from askwhy_server.datasets import Example, builder, read_dataset
from askwhy_server.datasets.dataset import ChatMessage, Document
from askwhy_server.datasets.literals import parse_cell

TEXTS = ["It was painted by Ilse\nBrandt.", 'O\'Lee said "no", twice.']
DOCUMENTS = tuple(map(Document, TEXTS))
HISTORY = [{"role": "User", "content": "Hi"}, {"role": "assistant", "content": "It's me"}]
SUFFIXES = ["jsonl", "json", "csv", "parquet"]
TITLES, SENTENCES = ["Kell", "Blank", "Orn"], [["It is old.", " Voss built it."], [], ["A river."]]


@pytest.fixture
def read_rows(tmp_path):
    def write_and_read(suffix, *rows):
        path = tmp_path / f"questions.{suffix}"
        if suffix == "parquet":
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(rows)), path)
        elif suffix == "csv":
            writer = csv.DictWriter(text := io.StringIO(), list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
            path.write_bytes(text.getvalue().encode())
        else:
            path.write_text(json.dumps(rows) if suffix == "json" else format_json_lines(*rows))
        return read_dataset(path)

    return write_and_read


def format_json_lines(*rows):
    return "\n".join(map(json.dumps, rows))


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    "names",
    [
        "user_input retrieved_contexts reference response reference_contexts",
        "question contexts ground_truth answer notes",
        "input retrieval_context expected_output actual_output context",
        "question context reference answer notes",
    ],
)
def test_log_columns_parse_to_same_example(read_rows, suffix, names):
    row = dict(zip(names.split(), ["Who?", TEXTS, "Brandt", "Lee", ["Unused."]], strict=True))
    dataset = read_rows(suffix, row | {"id": "a", "system": "Be brief.", "history": HISTORY})
    assert dataset.examples == [
        Example(
            "a",
            "Who?",
            ("Brandt",),
            documents=DOCUMENTS,
            system="Be brief.",
            history=(ChatMessage("user", "Hi"), ChatMessage("assistant", "It's me")),
            logged_answer="Lee",
        )
    ]
    context = dataset.examples[0].load_context()
    assert [item.text for item in context.documents.items] == TEXTS
    assert (context.system, context.history[1].content) == ("Be brief.", "It's me")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_logged_answer_never_replaces_missing_gold_answer(read_rows, suffix):
    row = {"question": "Who?", "context": "P", "answer": "Lee"}
    examples = read_rows(suffix, row | {"ground_truth": "Voss"}, row).examples
    assert [(e.answers, e.logged_answer) for e in examples] == [(("Voss",), "Lee"), (None, "Lee")]


def test_answer_is_gold_without_another_gold_column(read_rows):
    row = {"question": "Who?", "context": "P", "answer": "Voss", "response": "Lee"}
    [example] = read_rows("csv", row).examples
    assert (example.answers, example.logged_answer) == (("Voss",), "Lee")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_empty_document_list_is_valid(read_rows, suffix):
    row = {"user_input": "Who?", "retrieved_contexts": [], "reference_contexts": ["Unused."]}
    [example] = read_rows(suffix, row).examples
    assert (example.documents, example.answers, example.kind) == ((), None, CONTEXT_KIND_DOCUMENTS)
    assert example.load_context().WhichOneof("kind") == "documents"


@pytest.mark.parametrize(
    ("column", "cell", "expected"),
    [
        ("context", str(np.array(TEXTS, dtype=object)), DOCUMENTS),
        ("context", json.dumps(TEXTS), DOCUMENTS),
        ("documents", [{"id": 7, "title": "T", "text": "A"}], (Document("A", "7", "T"),)),
        ("documents", "[Document(metadata={'n': 1}, page_content='A')]", (Document("A"),)),
        ("contexts", "[1] A|B", (Document("[1] A|B"),)),
        ("retrieval_context", "A.|B.", (Document("A."), Document("B."))),
        ("retrieval_context", "| a | b |\n|---|---|", (Document("| a | b |\n|---|---|"),)),
        ("context", "[1] See [2]", "[1] See [2]"),
        ("context", "[1, 2]", "[1, 2]"),
        ("context", '[{"price": 9}]', '[{"price": 9}]'),
        ("context", '["Hello" is a song] of [1984]', '["Hello" is a song] of [1984]'),
    ],
)
def test_cell_is_read_as_documents_or_passage(read_rows, column, cell, expected):
    [example] = read_rows("csv", {"question": "Who?", column: cell}).examples
    assert (example.passage or example.documents) == expected


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"contexts": ["A", " "]}, "documents[1] is empty"),
        ({"contexts": ["A", None]}, "documents[1] must be text"),
        ({"contexts": ["\ud800"]}, "surrogate"),
        ({"contexts": ["A"] * 2_001}, "the limit is 2,000"),
        ({"contexts": "['A', 'B"}, "malformed or truncated"),
        ({"contexts": "['A' ... 'Z']"}, "malformed or truncated"),
        ({"contexts": {"a": "b"}}, "list of documents"),
        ({"image": "a.png"}, "documents and image"),
        ({"history": [{"role": "tool", "content": "x"}]}, "unknown role 'tool'"),
        ({"history": ["Hi"]}, "history[0] must be an object"),
        ({"history": "Hi"}, "history must be a list"),
        ({"system": ["x"]}, "system must be text"),
    ],
)
def test_invalid_row_is_reported_by_name(read_rows, fields, cause):
    row = {"question": "Who?", "contexts": ["A"]}
    [error] = read_rows("jsonl", row, row | fields).problems
    assert error.startswith("line 2: ")
    assert cause in error


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text() | st.dictionaries(st.sampled_from(["text", "id"]), st.text())))
def test_printed_list_round_trips(items):
    assert parse_cell(repr(items)) == parse_cell(str(np.array(items, dtype=object))) == items


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("is_official", [True, False])
def test_hotpotqa_keeps_titles_and_supporting_facts(read_rows, suffix, is_official):
    context = {"title": TITLES, "sentences": SENTENCES}
    facts = {"title": ["Kell", "Orn", "Orn", "Absent"], "sent_id": [1, 0, 902, 0]}
    if is_official:
        suffix = suffix.replace("parquet", "json")  # Parquet has no lists of mixed types.
        context, facts = ([*map(list, zip(*d.values(), strict=True))] for d in (context, facts))
    row = {"_id": "h", "question": "Who?", "answer": "Voss", "context": context}
    [example] = read_rows(suffix, row | {"supporting_facts": facts}).examples
    assert (example.id, example.answers) == ("h", ("Voss",))
    assert example.documents == (
        Document("It is old. Voss built it.", title="Kell"),
        Document("A river.", title="Orn"),
    )
    sentences = [
        example.documents[e.document_index].text[e.start : e.end] for e in example.evidence
    ]
    assert sentences == ["Voss built it.", "A river."]


@pytest.mark.parametrize("header", [[], [{"header": {"dataset": "NewsQA", "split": "dev"}}]])
def test_mrqa_line_yields_all_its_questions(tmp_path, header):
    entries = [{"qid": name, "question": "Who?", "answers": [name]} for name in "ab"]
    text = format_json_lines(*header, {"context": "[PAR] P [SEP]", "qas": entries})
    (path := tmp_path / "NewsQA.jsonl.gz").write_bytes(gzip.compress(text.encode()))
    dataset = read_dataset(path)
    assert dataset.examples == [Example(name, "Who?", (name,), "[PAR] P [SEP]") for name in "ab"]
    assert dataset.problems == []


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (1911, ("1911",)),
        (1911.0, ("1911",)),
        (1.05, ("1.05",)),
        (float("nan"), None),
        (datetime.datetime(1911, 5, 2), ("1911-05-02",)),
        ({"text": ["Voss"], "answer_start": [0]}, ("Voss",)),
    ],
)
def test_parquet_value_is_read_as_text(read_rows, value, expected):
    row = {"question": "When?", "context": "P", "answers": value, "embedding": [0.5]}
    assert read_rows("parquet", row).examples == [Example("row-1", "When?", expected, "P")]


def test_unusable_parquet_file_is_rejected(read_rows, tmp_path):
    with pytest.raises(InvalidInput, match="no column 'question'; found 'prompt', 'context'"):
        read_rows("parquet", {"prompt": "Who?", "context": "P"})
    path = tmp_path / "questions.parquet"
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InvalidInput, match="not a readable Parquet file"):
        read_dataset(path)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_row_limit_is_exact(read_rows, monkeypatch, suffix):
    monkeypatch.setattr(builder, "MAX_ROWS", 2)
    rows = [{"question": "Who?", "passage": "P"}] * 3
    assert len(read_rows(suffix, *rows[:2]).examples) == 2
    with pytest.raises(InvalidInput, match="more than 2 rows"):
        read_rows(suffix, *rows)


@pytest.mark.parametrize(
    "text",
    [
        json.dumps({"data": [{"paragraphs": [{"context": "P", "qas": [{"question": "A?"}] * 3}]}]}),
        json.dumps({"context": "P", "qas": [{"question": "A?"}] * 3}),
        json.dumps({"questions": [{"image_id": 1, "question": "A?"}] * 3}),
        json.dumps({"questions": [{"image_index": 1, "image_filename": "a"}] * 3}),
        "id\tutterance\tcontext\ttargetValue\n" + "a\tA?\ta.csv\t1\n" * 3,
        "what is in the image1 ?\nchair\n" * 3,
    ],
    ids=["squad", "mrqa", "vqa", "clevr", "wtq", "daquar"],
)
def test_row_limit_applies_to_public_formats(tmp_path, monkeypatch, text):
    monkeypatch.setattr(builder, "MAX_ROWS", 2)
    (path := tmp_path / "questions").write_text(text)
    with pytest.raises(InvalidInput, match="more than 2 rows"):
        read_dataset(path)
