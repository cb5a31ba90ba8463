"""`evaluate`, `attack`, `audit` and the gate on a model behind an OpenAI-compatible endpoint."""

import json
import re
from itertools import count, product

import pytest

from askwhy_server import evaluate, local, run_audit
from askwhy_server.model_client import retries
from tests.chat_server import create_error, create_reply, find_builder
from tests.tiny import PASSAGE, QUESTION

KEY = "sk-test-0123456789abcdefWXYZ"
BRIDGES = [
    "".join(parts) for parts in product(["Kel", "Sar", "Orn", "Bra"], ["ven", "dor", "mik", "tal"])
]


@pytest.fixture
def write_data(tmp_path):
    def write_file(kind="passage", question_count=None):
        lines = []
        for bridge in BRIDGES[:question_count]:
            texts = [
                f"Mara Voss built the {bridge} bridge in 1911.",
                "The weather was mild.",
                "Boats are red.",
            ]
            context = texts if kind == "documents" else " ".join(texts)
            record = {"question": f"Who built the {bridge} bridge?", kind: context}
            lines.append(json.dumps(record | {"answer": "Mara Voss"}))
        (tmp_path / "data.jsonl").write_text("\n".join(lines))
        return tmp_path / "data.jsonl"

    return write_file


def parse_estimate(text):
    return int(re.search(r"about ([\d,]+) requests", text)[1].replace(",", ""))


def test_evaluate_prints_its_score_and_usage(chat_server, cli, write_data):
    result = cli("evaluate", write_data(), *chat_server.cli_options, "--json")
    assert json.loads(result.out)["score"] == 100
    assert "17 requests to the endpoint: 170 prompt and 34 completion tokens." in result.err


@pytest.mark.parametrize(("limit", "expected_limit"), [(None, 1024), (32, 32)])
def test_default_token_limit_fits_a_verbose_model(
    limit, expected_limit, chat_server, cli, write_data
):
    path, arguments = write_data(question_count=1), ["--max-answer-tokens", limit] if limit else []
    cli("evaluate", path, *chat_server.cli_options, *arguments)
    evaluate(path, **chat_server.local_options, **{"max_answer_tokens": limit} if limit else {})
    limits = [body["max_completion_tokens"] for _, _, body in chat_server.requests]
    assert limits == [expected_limit] * 4


def test_evaluate_survives_intermittent_failures(chat_server, write_data, monkeypatch):
    monkeypatch.setattr(retries, "BACKOFF_SECONDS", 0)
    attempts, failures = {}, [create_error(429), create_error(500)] * 3 + [""]

    def respond(prompt):
        attempt = next(attempts.setdefault(prompt, count()))
        is_failing = "Question" in prompt and attempt < len(failures)
        return failures[attempt] if is_failing else find_builder(prompt)

    chat_server.respond = respond
    result = evaluate(write_data(question_count=4), **chat_server.local_options)
    assert (result.score, result.count, result.failed) == (100, 4, 0)


def test_cut_off_reply_is_neither_right_nor_wrong_and_is_requested_once(chat_server, write_data):
    cut_off = create_reply("Mara Voss", "length")
    chat_server.respond = lambda prompt: cut_off if BRIDGES[0] in prompt else "Ivo Lenz"
    result = evaluate(write_data(), **chat_server.local_options)
    assert (result.score, result.count, result.failed) == (0, 15, 1)
    assert len(chat_server.requests) == 1 + 16


def test_attack_names_what_cannot_run_and_invents_no_probability(chat_server):
    chat_server.respond = lambda p: (
        create_reply("", "length") if "one way" in p else find_builder(p)
    )
    with local(**chat_server.local_options) as client:
        report = client.attack(QUESTION, passage=PASSAGE, attacks=["prefix", "reduction"])
    prefix, reduction = report.results
    assert ("word attribution" in reduction.skip_reason, list(reduction.trials)) == (True, [])
    assert (prefix.no_verdict, prefix.broke) == (True, False)
    assert [bool(trial.refusal) for trial in prefix.trials].count(True) == 1
    assert not any(trial.HasField("probability") for trial in prefix.trials)
    assert len(chat_server.requests) == 1 + 2 + 2 * len(prefix.trials)


@pytest.mark.parametrize("kind", ["passage", "documents"])
def test_audit_states_its_requests_first_and_stores_no_key(
    kind, chat_server, cli, write_data, tmp_path, monkeypatch
):
    monkeypatch.setenv("ASKWHY_API_KEY", KEY)
    cut_off_once = iter([create_error(400, f"too long for {KEY}")])
    chat_server.respond = lambda p: (
        next(cut_off_once, find_builder(p)) if BRIDGES[1] in p else find_builder(p)
    )
    arguments = "audit", write_data(kind), "--out", tmp_path / "audit", *chat_server.cli_options
    result = cli(*arguments)
    assert result.status == 0, result.err
    assert 1 <= parse_estimate(result.err.splitlines()[0]) / len(chat_server.requests) < 1.5
    text = " ".join(result.out.split())
    assert "needs word attribution" in text
    assert "needs --attribution-model" in text
    stored = "".join(
        path.read_text() for path in (tmp_path / "audit").rglob("*.*") if path.is_file()
    )
    assert "too long for [key]" in stored
    assert KEY not in stored + result.out + result.err
    assert '"probability"' not in stored
    assert parse_estimate(cli(*arguments).err) == 0


def test_gate_fails_when_only_the_weights_behind_the_name_change(chat_server, write_data, tmp_path):
    options = {"attacks": "prefix", "search": 0, **chat_server.local_options}
    run_audit(write_data(), tmp_path / "old", **options)
    assert run_audit(
        write_data(), tmp_path / "same", against=tmp_path / "old", **options
    ).gate_passed
    # The original answers stay, so only the attack shows the change.
    chat_server.respond = lambda prompt: (
        "Ivo Lenz" if "words Who" in prompt else find_builder(prompt)
    )
    result = run_audit(write_data(), tmp_path / "new", against=tmp_path / "old", **options)
    assert (result.gate_passed, result.summary.comparison.verdict) == (False, "worse")


def test_proxy_guides_every_attack_and_is_named(chat_server, cli, write_data, tmp_path, tiny_model):
    arguments = "audit", write_data(question_count=4), "--out", tmp_path / "audit", "--json"
    proxy_options = "--attribution-model", tiny_model("llama"), "--device", "cpu"
    result = cli(*arguments, *chat_server.cli_options, *proxy_options)
    summary = json.loads(result.out)
    assert summary["attacks"]["reduction"]["applied"] == summary["scored_count"]
    assert not any(metrics["skip_reason"] for metrics in summary["attacks"].values())
    assert tiny_model("llama") in summary["notes"][0]
    assert 1 <= parse_estimate(result.err) / len(chat_server.requests) < 1.5
    resumed = cli(*arguments, *chat_server.cli_options)
    assert (resumed.status, "--attribution-model" in resumed.err) == (2, True)
