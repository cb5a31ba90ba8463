"""The context options, `--html` and `--data` of `askwhy explain`."""

import errno
import json
import os
from pathlib import Path

import pytest

from askwhy import Client, Explanation, InternalError, Unavailable
from tests.tiny import PASSAGE, QUESTION

MODEL_ARGUMENTS = ("--model", "examples.sentence_picker:build")
EXPLAIN_ARGUMENTS = ("explain", QUESTION, "--passage", PASSAGE)
HISTORY = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


@pytest.fixture
def write_file(tmp_path):
    def write_text(name, text):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_text(text)
        return path

    return write_text


@pytest.fixture
def write_rows(write_file):
    return lambda *rows: write_file("log.jsonl", "\n".join(map(json.dumps, rows)))


@pytest.fixture
def explain_calls(monkeypatch):
    """Record the options of each `Client.explain` call, which returns an empty explanation."""
    calls = []

    def record_call(self, question, **options):
        calls.append(options)
        return Explanation(question=question)

    monkeypatch.setattr(Client, "explain", record_call)
    return calls


def parse_lines(result):
    return [json.loads(line) for line in result.out.splitlines()]


def test_repeated_passages_are_documents_in_command_line_order(cli, write_file, explain_calls):
    files = [write_file(name, name) for name in ("kell.txt", "a/same.txt", "b/same.txt")]
    history = write_file("history.json", json.dumps(HISTORY))
    result = cli(
        *("explain", QUESTION, "--passage-file", files[0], "--passage", "Second."),
        *("--passage-file", files[1], f"--passage-file={files[2]}", *MODEL_ARGUMENTS),
        *("--system", "Be brief.", "--history", history, "--attribute", "context", "--focus", "x"),
    )
    (call,) = explain_calls
    context = call["context"]
    assert [(item.id, item.title, item.text) for item in context.documents.items] == [
        ("kell.txt", "", "kell.txt"),
        ("", "", "Second."),
        (str(files[1]), "", "a/same.txt"),
        (str(files[2]), "", "b/same.txt"),
    ]
    assert (context.system, [turn.content for turn in context.history]) == (
        "Be brief.",
        ["Hi", "Hello"],
    )
    assert (result.status, call["attribute"], call["focus"]) == (0, "context", "x")


@pytest.mark.parametrize("command", ["explain", "attack", "doctor"])
def test_every_command_with_context_takes_documents(command, cli):
    passages = "--passage", "It spans the Orn river.", "--passage", "Mara Voss built the bridge."
    result = cli(command, QUESTION, *passages, *MODEL_ARGUMENTS)
    assert result.status == 0, result.err
    assert command == "doctor" or "Mara Voss built the bridge" in result.out


@pytest.mark.parametrize("command", ["explain", "attack", "doctor"])
@pytest.mark.parametrize("flag", ["--table", "--image", "--system", "--history", "--prompt-file"])
def test_repeated_single_option_is_refused(command, flag, cli):
    result = cli(command, QUESTION, flag, "a", flag, "b")
    assert (result.status, f"{flag} is given 2 times" in result.err) == (2, True)


@pytest.mark.parametrize(
    ("flag", "content", "expected_message"),
    [
        ("--passage-file", " \n", "input.txt: passage is empty"),
        ("--history", '{"role": "user"}', "input.txt must be a JSON list"),
        ("--history", '[{"role": "robot", "content": "Hi"}]', "unknown role 'robot'"),
        ("--history", '[{"role": "user"}]', "history[0] must be"),
        ("--prompt-file", '[{"role": "user", "content": "{question}"},]', "must be a JSON list"),
        ("--data", "", "--data cannot be combined with a QUESTION"),
    ],
)
def test_invalid_file_is_refused_by_name(flag, content, expected_message, cli, write_file):
    result = cli(*EXPLAIN_ARGUMENTS, flag, write_file("input.txt", content))
    assert (result.status, result.out) == (2, "")
    assert expected_message in result.err


def test_prompt_file_holds_template_or_messages(cli, tiny_model, write_file):
    def compute_probability(*arguments):
        options = "--model", tiny_model("t5"), "--answer", "Mara", "--steps", 1, "--json"
        return json.loads(cli(*EXPLAIN_ARGUMENTS, *options, *arguments).out)["probability"]

    template = "[{context}] {question}"
    messages = json.dumps([{"role": "user", "content": template}])
    expected = compute_probability("--prompt", template)
    assert compute_probability() != expected
    for content in f"{template}\n", messages:
        assert compute_probability("--prompt-file", write_file("prompt.txt", content)) == expected


def test_failed_page_write_keeps_old_page(cli, write_file, monkeypatch):
    page = write_file("pages/page.html", "old")

    def write_partially(path, text, **_):
        path.write_bytes(text[:10].encode())
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_text", write_partially)
    result = cli(*EXPLAIN_ARGUMENTS, *MODEL_ARGUMENTS, "--html", page)
    assert result.status > 1 and f"{page}: No space left" in result.err
    assert (page.read_text(), list(page.parent.iterdir())) == ("old", [page])


def test_page_write_keeps_symbolic_link_and_mode(cli, write_file, tmp_path):
    (page := write_file("page.html", "old")).chmod(0o600)
    (link := tmp_path / "link.html").symlink_to(page)
    assert cli(*EXPLAIN_ARGUMENTS, *MODEL_ARGUMENTS, "--html", link).status == 0
    assert link.is_symlink() and page.stat().st_mode & 0o777 == 0o600
    assert page.read_text().startswith("<!doctype html>")


def test_data_explains_logged_answers_and_reports_invalid_rows(cli, tiny_model, write_rows):
    row = {"user_input": QUESTION, "retrieved_contexts": ["It spans the Orn river.", PASSAGE]}
    data = write_rows(
        row | {"id": "a", "response": "Mara Voss"},
        row | {"id": "b", "response": "Not in any document"},
        row | {"id": "c", "user_input": ""},
        row | {"id": "d"},
    )
    result = cli("explain", "--data", data, "--model", tiny_model("bert"), "--steps", 1)
    unreadable, logged, refused, predicted = parse_lines(result)
    assert (unreadable["id"], unreadable["error"][:6]) == (None, "line 3")
    assert (logged["id"], logged["logged"], logged["answer"]) == ("a", True, "Mara Voss")
    assert (logged["document_index"], len(logged["documents"])) == (1, 2)
    assert (refused["id"], list(refused)) == ("b", ["id", "error"])
    assert (predicted["id"], predicted["logged"]) == ("d", False)
    assert result.status == 2 and result.err.endswith("Explained 2 of 4 rows.\n")


def test_data_sends_each_rows_conversation(cli, write_rows, explain_calls):
    row = {"question": QUESTION, "contexts": [PASSAGE], "system": "Logged.", "history": HISTORY}
    arguments = "explain", "--data", write_rows(row), *MODEL_ARGUMENTS
    assert [cli(*arguments).status, cli(*arguments, "--system", "New.").status] == [0, 0]
    contexts = [call["context"] for call in explain_calls]
    assert [(c.system, len(c.history)) for c in contexts] == [("Logged.", 2), ("New.", 2)]


@pytest.mark.parametrize("error", [InternalError("crashed"), Unavailable("no service")])
def test_data_exits_with_three_after_server_failure(error, cli, write_rows, monkeypatch):
    def explain_or_fail(self, question, **_):
        if question == "1?":
            raise error
        return Explanation(question=question)

    monkeypatch.setattr(Client, "explain", explain_or_fail)
    monkeypatch.setattr("askwhy_server.cli.explain_data._CONCURRENCY", 1)
    monkeypatch.setattr("askwhy_server.model_client.retries.BACKOFF_SECONDS", 0)
    data = write_rows(*({"question": f"{index}?", "passage": PASSAGE} for index in range(3)))
    result = cli("explain", "--data", data, *MODEL_ARGUMENTS)
    last_error = str(error) if isinstance(error, Unavailable) else None
    assert [line.get("error") for line in parse_lines(result)] == [None, str(error), last_error]
    assert result.status == 3


@pytest.mark.hub
def test_wrong_number_is_traced_to_other_plans_sentence(cli, write_rows):
    monthly = "Refunds: Monthly plans can be refunded within 14 days of purchase."
    annual = "Annual plans: Annual plans can be refunded within 30 days of purchase."
    data = write_rows(
        {
            "user_input": "How long do I have to get a refund on an annual plan?",
            "retrieved_contexts": [annual, monthly, "Pricing: The Pro plan costs 29 euros."],
            "response": "You have 14 days to get a refund on an annual plan.",
        }
    )
    options = "--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--attribute", "context"
    (line,) = parse_lines(cli("explain", "--data", data, "--focus", "14 days", *options))
    assert max(line["sources"], key=lambda source: source["score"])["text"] == monthly
