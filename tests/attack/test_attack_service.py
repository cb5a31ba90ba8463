import asyncio
import json

import pytest

from askwhy import AsyncClient, Client, InvalidInput, ModelChanged, UnknownModel
from askwhy.v1.attack_pb2 import AttackPlan, Phrase
from askwhy_server import local
from askwhy_server.inference.config import ModelSettings
from askwhy_server.server.config import ServerSettings
from askwhy_server.server.local import serve_in_background
from tests import tiny
from tests.attack.rule_based_models import FIRST_WORD, PASSAGE, QUESTION, ROBUST_MODEL

QUESTION_ATTACKS = ["prefix", "suffix", "phrase-search", "stop-words", "subject", "reduction"]
TYPO_ATTACKS = ["typos", "typos-unguided"]


@pytest.fixture(scope="module")
def server():
    with serve_in_background(ServerSettings(model=ModelSettings(FIRST_WORD))) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with Client(server.address) as client:
        yield client


def get_successful_attacks(report):
    return {result.name for result in report.results if result.broke}


def test_applicable_attacks_run_with_equal_control_counts(client):
    report = client.attack(QUESTION, passage=PASSAGE, gold="1911")
    assert (report.explanation.answer, report.metric, report.original) == ("1911", "f1", 1)
    assert [result.name for result in report.results] == [
        *QUESTION_ATTACKS,
        "addsent",
        "addsent-guided",
        *TYPO_ATTACKS,
        "evidence-edit",
        "evidence-removal",
        "evidence-removal-unguided",
    ]
    assert all(len(result.trials) == len(result.controls) for result in report.results)
    # The passage is one sentence, so evidence-removal has none left for its control.
    assert all(result.trials for result in report.results[:-2])
    assert get_successful_attacks(report) == {
        *("prefix", "phrase-search", "subject", "reduction", "typos")
    }


def test_only_typos_succeed_on_robust_model_with_exact_vocabulary():
    with local(ROBUST_MODEL) as client:
        report = client.attack(QUESTION, passage=PASSAGE, gold="1911")
    assert (report.original, get_successful_attacks(report)) == (1, set(TYPO_ATTACKS))


def test_image_model_runs_only_question_attacks(tiny_client):
    client, context = tiny_client("blip"), {"image": tiny.draw_image()}
    report = client.attack("What color is the ball?", **context)
    assert ([result.name for result in report.results], report.metric) == (
        QUESTION_ATTACKS + TYPO_ATTACKS,
        "stability",
    )
    with pytest.raises(InvalidInput, match="addsent is for passages and documents, not images"):
        client.attack("What color is the ball?", attacks=["addsent"], **context)


@pytest.mark.parametrize("gold", [["Kell"], []])
def test_attacks_cannot_succeed_on_incorrect_answer(client, gold):
    report = client.attack(QUESTION, passage=PASSAGE, gold=gold)
    assert (report.original, get_successful_attacks(report)) == (0, set())


def test_duplicate_inputs_are_predicted_once(client, server):
    def get_row_count():
        return server.metrics.registry.get_sample_value("askwhy_rows_total", {"model": FIRST_WORD})

    explanation = client.explain(QUESTION, passage=PASSAGE)
    initial_count = get_row_count()
    client.attack(
        QUESTION,
        passage=PASSAGE,
        attacks=["prefix", "phrase-search"],
        plan=AttackPlan(phrases=[Phrase(text="in not many words"), Phrase(text="tell me")]),
        explanation=explanation,
    )
    # prefix has 10 inputs, and all 4 inputs of phrase-search duplicate them.
    assert get_row_count() - initial_count == 10


def test_rejected_input_affects_only_its_trial(client):
    plan = AttackPlan(phrases=[Phrase(text="so " * 40), Phrase(text="well")])
    report = client.attack(QUESTION, passage=PASSAGE, attacks="phrase-search", plan=plan)
    rejected, accepted = report.results[0].trials
    assert (rejected.refusal, rejected.score) == ("question is too long for this model", 1)
    assert (accepted.refusal, accepted.answer, accepted.broke) == ("", "unknown", True)


def test_overstability_curve_keeps_top_ranked_words(client):
    plan = AttackPlan(ranking=["bridge", "when"], vocabulary_sizes=[0, 1, 2])
    report = client.attack(QUESTION, passage=PASSAGE, attacks="suffix", plan=plan)
    points = [(trial.question, trial.score) for trial in report.curve]
    assert points == [("", 0), ("bridge", 0), ("When bridge", 1)]


def test_mismatched_explanation_is_rejected(client):
    explanation = client.explain(QUESTION, passage=PASSAGE)
    explanation.fingerprint = "another"
    with pytest.raises(ModelChanged):
        client.attack(QUESTION, passage=PASSAGE, explanation=explanation)
    with pytest.raises(InvalidInput, match="explanation does not match question"):
        client.attack("Who else?", passage=PASSAGE, explanation=explanation)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attacks": ["shout"]}, "unknown attack 'shout'; use one of prefix, "),
        ({"metric": "bleu"}, "unknown metric"),
        ({"passage": " "}, "passage is empty"),
        ({"gold": 1911}, "wrong type"),
        ({"plan": AttackPlan(phrases=[Phrase(text="a")] * 9)}, "9 phrases; the limit is 8"),
        ({"plan": AttackPlan(phrases=[Phrase()])}, "is empty"),
    ],
)
def test_invalid_request_raises_descriptive_error(client, options, message):
    with pytest.raises(InvalidInput, match=message):
        client.attack(QUESTION, **{"passage": PASSAGE} | options)


def test_async_client_matches_sync_client(client, server):
    async def run_attack():
        async with AsyncClient(server.address) as async_client:
            return await async_client.attack(QUESTION, passage=PASSAGE)

    assert asyncio.run(run_attack()).results == client.attack(QUESTION, passage=PASSAGE).results


def test_attack_command_reports_successes_and_escapes_text(cli, server):
    arguments = (
        "attack",
        "When will [red]it\x1b[2J end?",
        "--passage",
        PASSAGE,
        "--attack",
        "prefix",
    )
    output = cli(*arguments, "--server", server.address)
    assert output.status == 0
    assert "5 of 5" in output.out and "[red]it" in output.out and "\x1b" not in output.out
    report = json.loads(cli(*arguments, "--server", server.address, "--suffix", "ok", "--json").out)
    assert [(result["name"], result["score"]) for result in report["results"]] == [
        ("prefix", 0),
        ("phrase-search", 1),
    ]


def test_attack_service_routes_by_model_name_across_processes(processes):
    models = {
        name: processes.start_server("model", "--model", factory)
        for name, factory in {"first-word": FIRST_WORD, "robust": ROBUST_MODEL}.items()
    }
    upstream_options = [f"--upstream={name}={model.address}" for name, model in models.items()]
    attribution = processes.start_server("attribution", *upstream_options)
    forwarded = processes.start_server("attack", "--attribution", attribution.address)
    direct = processes.start_server(
        "attack", "--attribution", attribution.address, *upstream_options
    )
    for server in (*models.values(), attribution, forwarded, direct):
        server.wait_until_ready()
    for attack in (forwarded, direct):
        with Client(attribution.address, attack_address=attack.address) as client:
            for name, expected in {"first-word": {"prefix"}, "robust": set()}.items():
                report = client.attack(QUESTION, passage=PASSAGE, model=name, attacks="prefix")
                assert (report.explanation.model, get_successful_attacks(report)) == (
                    name,
                    expected,
                )
            with pytest.raises(UnknownModel, match="it has first-word, robust"):
                client.attack(QUESTION, passage=PASSAGE, model="other")
        assert attack.get_metric("askwhy_attacks_total", model="first-word", outcome="broke") == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"role": "attack"}, "with --attribution HOST:PORT"),
        ({"role": "all", "attribution": "unused"}, "--attribution is for `serve attack`"),
        ({"role": "model", "upstreams": {"a": "unused"}}, "remove --upstream"),
        ({"role": "attack", "redis": "unused"}, "--redis is for `serve attribution`"),
        ({"role": "attribution", "model": ModelSettings(ROBUST_MODEL)}, "loads no model"),
    ],
)
def test_server_role_rejects_unused_options(settings, message):
    with (
        pytest.raises(InvalidInput, match=message),
        serve_in_background(ServerSettings(**settings)),
    ):
        pass
