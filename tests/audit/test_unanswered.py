"""Inputs without an answer: missing verdicts, the gate, reruns and cut-off answers."""

import json
import os
import random
import re
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import askwhy_server
from askwhy import Client, ModelFailed, Unsupported
from askwhy.v1.model_pb2 import DescribeResponse, Prediction
from askwhy_server.audit.coverage import has_enough_answers
from askwhy_server.audit.regression_gate import _PairedScores, _Score
from askwhy_server.model_client import retries
from tests.attack import rule_based_models
from tests.attack.rule_based_models import PASSAGE, QUESTION

FAST_OPTIONS = "--attack", "prefix", "--no-overstability"
WEAK_MODEL, HEALTHY_MODEL = f"{__name__}:WeakModel", f"{__name__}:HealthyModel"


class InjectedFault:
    """Raises with the message $FAULT on a question that contains $FAULT_TRIGGER."""

    def tokenize(self, question):
        if (message := os.environ.get("FAULT")) and os.environ["FAULT_TRIGGER"] in question:
            raise RuntimeError(message)
        return super().tokenize(question)


class WeakModel(InjectedFault, rule_based_models.FirstWord):
    pass


class HealthyModel(InjectedFault, rule_based_models.RobustModel):
    pass


@pytest.fixture
def set_fault(monkeypatch):
    monkeypatch.setattr(retries, "BACKOFF_SECONDS", 0)

    def set_variables(trigger, message="index out of range"):
        monkeypatch.setenv("FAULT", message if trigger else "")
        monkeypatch.setenv("FAULT_TRIGGER", trigger or "")

    return set_variables


def remove_error_types(directory):
    """Convert the records to those of version 0.1.0."""
    for path in directory.glob("*/*.jsonl"):
        path.write_text(path.read_text().replace('"refusal_type"', '"unknown"'))


@pytest.mark.parametrize(
    ("unanswered_count", "total_count", "expected"),
    [(0, 0, True), (1, 1, False), (1, 2, True), (2, 39, False), (5, 100, True), (6, 100, False)],
)
def test_enough_answers_means_five_percent_or_one(unanswered_count, total_count, expected):
    assert has_enough_answers(unanswered_count, total_count) == expected


def test_out_of_memory_stores_nothing_and_rerun_finds_weakness(run_audit, set_fault):
    set_fault("not many", "CUDA out of memory")
    result = run_audit("out", *FAST_OPTIONS, model=WEAK_MODEL)
    assert result.status == 3 and "No verdict; the same command resumes" in result.err
    assert not list(result.directory.glob("attack/*"))
    set_fault(None)
    result = run_audit("out", *FAST_OPTIONS, model=WEAK_MODEL)
    assert (result.status, result.summary["attacks"]["prefix"]["weakness"]) == (0, True)


def test_failed_edits_give_no_verdict(run_audit, set_fault):
    set_fault("not many")
    result = run_audit("out", *FAST_OPTIONS, "--attack", "stop-words", model=HEALTHY_MODEL)
    prefix, stop_words = result.summary["attacks"].values()
    assert (result.status, result.summary["no_verdict"]) == (3, ["prefix"])
    assert (prefix["weakness"], prefix["count"], prefix["unanswered"]) == (None, 0, 21)
    assert (stop_words["weakness"], stop_words["count"]) == (False, 21)
    assert prefix["first_refusal"].startswith("internal error; see request")
    page = (result.directory / "report.html").read_text()
    assert "<h1>No verdict: the model answered too few inputs for prefix." in page
    assert "No clear weakness showed under stop-words." in page


@pytest.mark.parametrize("trigger", ["not many", "Where", "spell"])
def test_rerun_of_released_audit_with_failures_matches_clean_audit(run_audit, set_fault, trigger):
    options = "--attack", "prefix", "--attack", "phrase-search", "--limit", 12, "--search", 6
    expected = run_audit("clean", *options, model=WEAK_MODEL).summary
    set_fault(trigger)
    result = run_audit("out", *options, model=WEAK_MODEL)
    assert result.status == 3 and result.summary["no_verdict"]
    remove_error_types(result.directory)
    set_fault(None)
    assert run_audit("out", *options, model=WEAK_MODEL).summary == expected


@pytest.mark.parametrize("trigger", ["not many", "When"])
def test_reference_with_failures_passes_no_model(run_audit, set_fault, trigger):
    set_fault(trigger)
    reference = run_audit("reference", *FAST_OPTIONS, model=HEALTHY_MODEL).directory
    remove_error_types(reference)
    set_fault(None)
    result = run_audit("out", *FAST_OPTIONS, "--against", reference, model=WEAK_MODEL)
    assert (result.status, result.summary["comparison"]["verdict"]) == (3, "no verdict")
    assert result.err.splitlines()[-1].startswith("The gate did not pass: no verdict")
    run_audit("reference", *FAST_OPTIONS, model=HEALTHY_MODEL)
    assert run_audit("out", *FAST_OPTIONS, "--against", reference, model=WEAK_MODEL).status == 1


def test_candidate_that_crashes_under_sensitivity_test_does_not_pass(
    run_audit, set_fault, get_address, data, tmp_path
):
    reference = run_audit("reference", "--attack", "subject", "--search", 0).directory
    set_fault("thimble")
    with Client(get_address(WEAK_MODEL)) as client:
        arguments = {"attacks": "subject", "search": 0, "against": reference, "client": client}
        result = askwhy_server.run_audit(data, tmp_path / "out", **arguments)
    assert (result.gate_passed, result.summary.comparison.verdict) == (False, "no verdict")


@given(st.integers(0, 2**32))
def test_hiding_scores_never_improves_gate_verdict(seed):
    rng = random.Random(seed)
    before_rate = rng.random()
    after_rate = before_rate + rng.uniform(-0.2, 0.2)
    pairs = [(rng.random() < before_rate, rng.random() < after_rate) for _ in range(200)]
    complete, partial = _PairedScores(), _PairedScores()
    for index, (before, after) in enumerate(pairs):
        complete.add(_Score(before), _Score(after), index)
        # Only scores that count against the candidate are hidden, on either side.
        hidden_side = rng.randrange(10) if before > after else None
        partial.add(
            _Score(1, is_known=False) if hidden_side == 0 else _Score(before),
            _Score(1, is_known=False) if hidden_side == 1 else _Score(after),
            index,
        )
    expected, actual = (
        item.compute_difference(0.95, False).verdict for item in (complete, partial)
    )
    assert actual in {expected, "no verdict"}


def test_attack_command_exits_three_without_verdict(cli, get_address, set_fault):
    set_fault("not many")
    arguments = "--passage", PASSAGE, "--attack", "prefix", "--server", get_address(HEALTHY_MODEL)
    result = cli("attack", QUESTION, *arguments)
    assert result.status == 3 and "No verdict on prefix" in result.out and "0 of 4" in result.out
    trial = json.loads(cli("attack", QUESTION, *arguments, "--json").out)["results"][0]["trials"][1]
    assert (trial["refusal_type"], trial["broke"], trial["changed"]) == (
        "ModelFailed",
        False,
        False,
    )


@pytest.mark.parametrize(
    ("message", "expected_type"), [("no index", "ModelFailed"), ("out of memory", "InternalError")]
)
def test_stream_items_keep_error_type(get_address, set_fault, message, expected_type):
    set_fault("Who", message)
    items = [{"question": question, "passage": PASSAGE} for question in ("Who else?", "", QUESTION)]
    with Client(get_address(WEAK_MODEL)) as client:
        names = [type(item).__name__ for item in client.explain_many(items)]
    assert names == [expected_type, "InvalidInput", "Explanation"]


def evaluate_with(data, first_outcomes):
    """Evaluate a client that has `first_outcomes` for the first rows, and is otherwise correct."""
    rows = list(map(json.loads, data.read_text().splitlines()))
    outcomes = {row["question"]: Prediction(answer=row["answers"][0]) for row in rows}
    outcomes |= dict(zip(outcomes, first_outcomes, strict=False))

    def predict(question, **_):
        if isinstance(outcomes[question], Exception):
            raise outcomes[question]
        return outcomes[question]

    client = SimpleNamespace(predict=predict, describe=lambda kind: DescribeResponse())
    return askwhy_server.evaluate(data, client=client)


@pytest.mark.parametrize(
    "outcome",
    [ModelFailed("filtered"), Prediction(truncated=True), Prediction(probability=float("nan"))],
)
def test_evaluate_scores_no_failure(data, outcome):
    evaluation = evaluate_with(data, [outcome])
    assert (evaluation.score, evaluation.count, evaluation.failed) == (100, 29, 1)
    with pytest.raises(ModelFailed, match="no score: the model failed on 2 of 30"):
        evaluate_with(data, [outcome] * 2)


def test_missing_capability_is_not_one_invalid_input(data):
    with pytest.raises(Unsupported):
        evaluate_with(data, [Unsupported("no gradients")])


def test_cut_off_answers_are_reported(cli, tiny_client, tmp_path):
    data = rule_based_models.write_jsonl(
        tmp_path / "data.jsonl", rule_based_models.generate_records(2)
    )
    server = "--server", tiny_client("t5").address
    result = cli("evaluate", data, *server)
    assert "; 2 cut off at the token limit" in result.out
    assert "question q1: the answer was cut off" in result.err
    result = cli("audit", data, "--out", tmp_path / "out", *FAST_OPTIONS, *server)
    text = " ".join(result.out.split())
    assert re.search(r"2 original answers and [1-9]\d* answers to edits were cut off", text)
