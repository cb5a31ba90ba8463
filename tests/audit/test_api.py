"""`askwhy_server.run_audit` and `askwhy_server.evaluate`."""

import json
from types import SimpleNamespace

import msgspec
import pytest

import askwhy_server
from askwhy import Client, InvalidInput
from tests.attack import rule_based_models

FAST_ARGUMENTS = {"attacks": "prefix", "overstability": False}


@pytest.fixture
def client(get_address):
    with Client(get_address(rule_based_models.FIRST_WORD)) as client:
        yield client


@pytest.fixture
def forbid_model_loading(monkeypatch):
    def fail_test(**_):
        pytest.fail("a model was loaded")

    monkeypatch.setattr("askwhy_server.server.local.local", fail_test)


def test_run_audit_with_local_model_matches_command_and_prints_nothing(
    run_audit, data, tmp_path, capsys
):
    command_result = run_audit("command", "--attack=prefix", "--limit=12", "--seed=3", "--search=2")
    capsys.readouterr()
    arguments = {"attacks": ["prefix"], "limit": 12, "seed": 3, "search": 2}
    result = askwhy_server.run_audit(
        str(data),
        str(tmp_path / "api"),
        **arguments,
        model=rule_based_models.FIRST_WORD,
        device="cpu",
    )
    assert capsys.readouterr() == ("", "")
    assert (result.summary.count, result.summary.attacks["prefix"].broke) == (12, 10)
    assert (result.gate_passed, result.report_path) == (None, tmp_path / "api/report.html")
    assert json.loads(json.dumps(result.summary.to_json())) == command_result.summary
    for name in ("summary.json", "failures.jsonl", "report.html"):
        assert (tmp_path / "api" / name).read_text() == (tmp_path / "command" / name).read_text()


def test_evaluate_with_local_model_matches_command_and_prints_nothing(cli, data, capsys):
    printed = cli(
        "evaluate", data, "--limit=7", "--model", rule_based_models.FIRST_WORD, "--json"
    ).out
    capsys.readouterr()
    evaluation = askwhy_server.evaluate(str(data), limit=7, model=rule_based_models.FIRST_WORD)
    assert capsys.readouterr() == ("", "")
    assert (evaluation.count, evaluation.metric, evaluation.score) == (7, "f1", 100)
    assert msgspec.to_builtins(evaluation) == json.loads(printed)


def test_run_audit_returns_gate_outcome(client, data, tmp_path):
    reference = str(tmp_path / "reference")
    arguments = FAST_ARGUMENTS | {"against": reference}
    askwhy_server.run_audit(data, reference, **FAST_ARGUMENTS, model=rule_based_models.ROBUST_MODEL)
    worse = askwhy_server.run_audit(data, tmp_path / "worse", **arguments, client=client)
    assert (worse.gate_passed, worse.summary.comparison.verdict) == (False, "worse")
    same = askwhy_server.run_audit(
        data, reference, **arguments, model=rule_based_models.ROBUST_MODEL
    )
    assert (same.gate_passed, same.summary.comparison.verdict) == (True, "inconclusive")


def test_only_last_shard_returns_summary(client, data, tmp_path):
    first, last = (
        askwhy_server.run_audit(
            data, tmp_path / "out", shard=shard, **FAST_ARGUMENTS, client=client
        )
        for shard in ("0/2", "1/2")
    )
    assert (first.summary, first.report_path, first.remaining_chunk_count) == (None, None, 3)
    assert (last.summary.count, last.remaining_chunk_count) == (30, 0)


def test_any_object_with_protocol_methods_serves_as_client(client, data, tmp_path):
    methods = {name: getattr(client, name) for name in ("describe", "predict", "explain", "attack")}
    minimal_client = SimpleNamespace(**methods)
    result = askwhy_server.run_audit(data, tmp_path / "out", limit=4, client=minimal_client)
    assert (
        result.summary.original == askwhy_server.evaluate(data, client=minimal_client).score == 100
    )


def test_callbacks_receive_progress_and_warnings(client, tmp_path):
    rows = [
        *rule_based_models.generate_records(10),
        {"question": "", "passage": rule_based_models.PASSAGE},
    ]
    data, updates, warnings = (
        rule_based_models.write_jsonl(tmp_path / "invalid.jsonl", rows),
        [],
        [],
    )
    askwhy_server.evaluate(data, client=client, on_progress=updates.append)
    assert [(update.completed, update.total) for update in updates] == [(n, 10) for n in range(11)]
    updates.clear()
    callbacks = {"on_progress": updates.append, "on_warning": warnings.append}
    askwhy_server.run_audit(data, tmp_path / "out", **FAST_ARGUMENTS, **callbacks, client=client)
    assert {update.title for update in updates} == {"Starting", "Ranking words", "Attacking"}
    assert updates[-1].completed == updates[-1].total > 0
    assert warnings == [f"{data}: line 11: question is empty"]


@pytest.mark.usefixtures("forbid_model_loading")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"limit": 0}, "limit is 0"),
        ({"limit": 2.5}, "limit is 2.5"),
        ({"seed": None}, "seed is None"),
        ({"seed": 2**63}, "seed is 9223372036854775808"),
        ({"search": -1}, "search is -1"),
        ({"search": 30}, "leaves none of 30 questions"),
        ({"concurrency": 65}, "concurrency is 65"),
        ({"phrase_position": "middle"}, "phrase_position is 'middle'"),
        ({"attacks": ["unknown"]}, "unknown attack"),
        ({"shard": "2/2"}, "must be I/N"),
        ({"against": "absent"}, "is not an audit"),
        ({"data": "absent.jsonl"}, "absent.jsonl"),
        ({"out": __file__}, "is a file"),
        ({"client": object()}, "unexpected arguments with client: model"),
    ],
)
def test_run_audit_rejects_invalid_input_before_loading_model(data, tmp_path, arguments, message):
    with pytest.raises(InvalidInput, match=message):
        askwhy_server.run_audit(
            **{"data": data, "out": tmp_path / "out"} | arguments, model="qanet"
        )
    assert not (tmp_path / "out").exists()


@pytest.mark.usefixtures("forbid_model_loading")
def test_evaluate_rejects_invalid_input_before_loading_model(data, tmp_path):
    with pytest.raises(InvalidInput, match="limit is 0"):
        askwhy_server.evaluate(data, limit=0, model="qanet")
    unlabeled = rule_based_models.write_jsonl(
        tmp_path / "unlabeled.jsonl", rule_based_models.generate_records(2, gold=False)
    )
    with pytest.raises(InvalidInput, match="no question has a gold answer"):
        askwhy_server.evaluate(unlabeled, model="qanet")
