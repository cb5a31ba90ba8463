"""The route that parses a data file for the web page."""

import gzip
import io
import json
import os

import pyarrow.parquet
import pytest

from askwhy import Credentials
from askwhy_server.datasets.sidecar_files import FileFinder
from askwhy_server.server.http import uploads
from tests.processes import ROOT
from tests.server.http_client import send_request, start_server

ROW = {"question": "Who?", "passage": "Mara Voss built it."}


@pytest.fixture(scope="module")
def server():
    with start_server(credentials=Credentials(token="sesame")) as running_server:
        yield running_server


@pytest.fixture
def upload(server):
    headers = {"Authorization": "Bearer sesame"}
    return lambda body, suffix="": send_request(
        server.http_url, f"/ui/rows?suffix={suffix}", body, headers
    )


def encode_parquet(rows):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    return file.getvalue()


def test_upload_requires_the_token(server):
    assert send_request(server.http_url, "/ui/rows", ROW).status == 401


def test_log_rows_have_their_context_and_answers(upload):
    content = upload((ROOT / "examples/chat_log.jsonl").read_bytes() + b"{\n", ".jsonl").json
    assert (content["row_count"], content["problem_count"]) == (2, 1)
    assert content["problems"][0].startswith("line 3: not valid JSON")
    row = content["rows"][1]
    assert [item["id"] for item in row.pop("context")["documents"]["items"]] == ["sarn", "kell"]
    assert row == {
        "id": "year",
        "question": "When was the Sarn bridge built?",
        "gold_answers": ["1932"],
        "logged_answer": "It was built in 1932.",
    }


def test_csv_json_and_parquet_give_the_same_row(upload):
    for body in (b"query;context\nWho?;Mara Voss built it.\n", ROW, encode_parquet([ROW])):
        (row,) = upload(body).json["rows"]
        assert (row["question"], row["context"]["passage"]) == tuple(ROW.values())


@pytest.fixture
def file_lookups(monkeypatch):
    """The paths that a reader tried to resolve."""
    paths = []
    for name in ("find_path", "list_directory"):
        monkeypatch.setattr(FileFinder, name, lambda _, path: paths.append(path))
    return paths


@pytest.mark.parametrize("kind", ["table", "image"])
def test_row_that_names_a_file_is_skipped_without_a_lookup(upload, tmp_path, file_lookups, kind):
    path = tmp_path / "private.csv"
    path.write_text("name\nprivate value\n")
    names = str(path), os.path.relpath(path), str(tmp_path / "absent.csv")
    rows = [ROW, *({"question": "Who?", kind: name} for name in names)]
    content = upload(json.dumps(rows)).json
    assert [row["context"]["passage"] for row in content["rows"]] == [ROW["passage"]]
    assert content["problems"] == [
        f"question {number}: the row names a file as its {kind}, which an upload lacks"
        for number in (2, 3, 4)
    ]
    assert file_lookups == []


@pytest.mark.parametrize(
    "body",
    [
        {"questions": [{"image_id": 1, "question": "Who?", "question_id": 1}]},
        {"questions": [{"image_filename": "a.png", "image_index": 0, "question": "Who?"}]},
        b"id\tutterance\tcontext\ttargetValue\nnu-0\tWho?\tcsv/1.csv\tVoss\n",
        b"what is on the desk in the image1 ?\nbook\n",
    ],
    ids=["vqa", "clevr", "wtq", "daquar"],
)
def test_data_set_with_companion_files_is_refused_without_a_lookup(upload, file_lookups, body):
    response = upload(body)
    assert (response.status, file_lookups) == (400, [])
    assert "needs its table or image files" in response.json["message"]


def test_unusable_file_is_refused_with_the_cause(upload):
    for body, suffix, expected_status, expected_message in (
        (b"", "", 400, "no questions"),
        (b"Nation,Gold\nNorway,14\n", ".csv", 400, "no column 'question'"),
        (gzip.compress(b"{}"), ".GZ", 400, "decompress it"),
        (b"\n" * 1_000_001, ".jsonl", 413, "over 1,000,000 values"),
    ):
        response = upload(body, suffix)
        assert response.status == expected_status
        assert expected_message in response.json["message"]


def test_decoded_size_and_response_size_are_bounded(upload, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_DECODED_BYTES", 2_500)
    passage = "a" * 1_000
    response = upload(encode_parquet([ROW | {"passage": passage}] * 5))
    assert "more than 2,500 decoded bytes" in response.json["message"]
    content = upload({"context": passage, "qas": [{"question": "Who?"}] * 5}).json
    assert (len(content["rows"]), content["row_count"]) == (2, 5)
