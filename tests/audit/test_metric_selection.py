import json

import pytest

from askwhy import Client
from askwhy.errors import InvalidInput
from askwhy.requests import make_context
from askwhy.v1.model_pb2 import Prediction
from askwhy_server import evaluate, run_audit
from askwhy_server.attack.perturbations.base import Perturbation
from askwhy_server.attack.scoring import AttackScorer
from askwhy_server.datasets import METRICS, read_dataset
from askwhy_server.datasets.metrics.judge import JudgeError
from askwhy_server.server.metric_request import MetricRequest
from tests.attack import rule_based_models

OPTIONS = ("--attack", "prefix", "--attack", "reduction", "--limit", "8")
MODEL = rule_based_models.FIRST_WORD


def judge_exact_match(question, answer, gold_answers, context):
    assert question and context
    return answer in gold_answers


def judge_opposite(question, answer, gold_answers, context):
    return answer not in gold_answers


class ChatClient(Client):
    """Presents a rule-based model as a generative one that predicts whole sentences."""

    def describe(self, **options):
        description = super().describe(**options)
        description.capabilities.generative = True
        return description

    def predict(self, question, **options):
        prediction = super().predict(question, **options)
        prediction.answer = f"According to this text, it is {prediction.answer}."
        return prediction


@pytest.fixture
def client(get_address):
    with Client(get_address(MODEL)) as client:
        yield client


@pytest.fixture
def chat_client(get_address):
    with ChatClient(get_address(MODEL)) as client:
        yield client


def audit_prefix(data, directory, client, **options):
    options |= {"limit": 8, "attacks": "prefix", "overstability": False}
    return run_audit(data, directory, client=client, **options).summary


def remove_scoring_key(directory):
    manifest = json.loads((path := directory / "manifest.json").read_text())
    del manifest["scoring"]
    path.write_text(json.dumps(manifest))


def test_generative_model_is_scored_by_what_it_states(data, client, chat_client):
    extractive, generative = (evaluate(data, client=c) for c in (client, chat_client))
    assert (extractive.metric, generative.metric) == ("f1", "contains")
    assert generative.score == extractive.score == 100
    assert evaluate(data, client=chat_client, metric="f1").score < 50


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"documents": []}, "contains"),
        ({"table": "data.jsonl"}, "contains"),
        ({"image": "data.jsonl"}, "accuracy"),
        ({"passage": "P", "metric": "f1"}, "f1"),
    ],
)
def test_default_for_generative_model_depends_on_file(tmp_path, fields, expected):
    path = rule_based_models.write_jsonl(tmp_path / "data.jsonl", [{"question": "Who?"} | fields])
    assert read_dataset(path).select_metric(is_generative=True).name == expected


@pytest.mark.parametrize("is_released", [False, True])
def test_stored_audit_keeps_its_metric(data, tmp_path, chat_client, is_released):
    reference = tmp_path / "reference"
    audit_prefix(data, reference, chat_client, metric="f1")
    if is_released:
        remove_scoring_key(reference)
    assert audit_prefix(data, reference, chat_client).metric == "f1"
    assert audit_prefix(data, tmp_path / "gated", chat_client, against=reference).metric == "f1"
    assert audit_prefix(data, tmp_path / "new", chat_client).metric == "contains"
    with pytest.raises(InvalidInput, match="reference is scored with --metric f1"):
        audit_prefix(data, tmp_path / "other", chat_client, against=reference, metric="contains")
    with pytest.raises(InvalidInput, match="reference is scored with --metric f1"):
        audit_prefix(data, tmp_path / "new", chat_client, against=reference)


def test_released_audit_of_chinese_keeps_f1_by_words(tmp_path, client):
    rows = [
        row | {"answers": [f"林{row['answers'][0]}"]}
        for row in rule_based_models.generate_records(8)
    ]
    data = rule_based_models.write_jsonl(tmp_path / "chinese.jsonl", rows)
    reference = tmp_path / "reference"
    assert audit_prefix(data, reference, client, metric="word-f1").original == 0
    remove_scoring_key(reference)
    gated = audit_prefix(data, tmp_path / "gated", client, against=reference)
    assert (gated.metric, gated.original) == ("f1", 0)
    assert audit_prefix(data, tmp_path / "new", client).original > 50


def test_judge_equal_to_a_metric_gives_the_same_audit(run_audit):
    expected = run_audit("metric", *OPTIONS, "--metric", "accuracy").summary
    actual = run_audit("judge", *OPTIONS, "--judge", f"{__name__}:judge_exact_match").summary
    assert actual["metric"] == "judge"
    assert expected["attacks"]["prefix"]["score"] < expected["original"]
    for key in ("original", "attacks", "overstability"):
        assert actual[key] == expected[key]


def test_stored_judge_must_be_named_again(data, tmp_path, client):
    reference = tmp_path / "reference"
    assert audit_prefix(data, reference, client, judge=judge_opposite).original == 0
    for options in ({}, {"judge": judge_exact_match}):
        with pytest.raises(InvalidInput, match=r"scored with --judge .*:judge_opposite"):
            audit_prefix(data, tmp_path / "new", client, against=reference, **options)


def test_commands_apply_judge(cli, get_address, data):
    options = "--server", get_address(MODEL), "--json", "--judge", f"{__name__}:judge_opposite"
    assert json.loads(cli("evaluate", data, *options).out)["score"] == 0
    example = read_dataset(data).examples[0]
    arguments = example.question, "--passage", example.passage, "--gold", "Nobody"
    report = json.loads(cli("attack", *arguments, "--attack", "prefix", *options).out)
    assert (report["metric"], report["original"]) == ("judge", 1)


def test_judge_failure_is_never_a_score(data, client):
    with pytest.raises(JudgeError, match="ZeroDivisionError"):
        evaluate(data, client=client, judge=lambda **_: 1 / 0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"metric": "bleu"}, "unknown metric 'bleu'"),
        ({"metric": "f1", "judge": judge_opposite}, "either a metric or a judge"),
        ({"judge": "qanet"}, "cannot load qanet as a judge: .*generative models"),
    ],
)
def test_invalid_metric_is_rejected(data, client, options, cause):
    with pytest.raises(InvalidInput, match=cause):
        evaluate(data, client=client, **options)


def test_rephrased_correct_answer_is_unchanged():
    scorer = AttackScorer(METRICS["contains"], "Voss built the bridge.", ["Voss"])
    trials = [
        scorer.score_trial(Perturbation("tower", "Who built the tower?"), Prediction(answer=answer))
        for answer in ("The tower was built by Voss.", "The tower was built by Lee.")
    ]
    assert [(trial.changed, trial.score) for trial in trials] == [(False, 1), (True, 0)]


@pytest.mark.hub
def test_generative_model_judges_answers():
    request = MetricRequest(None, "google/flan-t5-small")
    with request.open_judge():
        metric = request.metric.bind_question("Who built the bridge?", make_context(passage="P"))
        scores = [metric.score(f"{name} built it.", ["Mara Voss"]) for name in ("Mara Voss", "Lee")]
    assert scores == [1, 0]
