"""Explanations of a remote model: by deletion and regeneration, and through a local proxy."""

import json
import random
from itertools import combinations
from math import comb

import pytest

from askwhy import Client, InvalidInput, to_dict, to_html
from askwhy.errors import InternalError
from askwhy_server import local
from askwhy_server.attribution.regeneration import MAX_GROUPS, compute_recall
from askwhy_server.inference.config import ModelSettings
from askwhy_server.server.config import ServerSettings
from askwhy_server.server.local import serve_in_background
from tests.chat_server import ChatServer, create_error, create_reply, find_builder
from tests.tiny import PASSAGE, QUESTION

WEATHER, OTHER_BRIDGE = "The weather was mild.", "Ivo Lenz built the Sarn bridge."
DOCUMENTS = [WEATHER, {"id": "kb-17", "title": "Kell", "text": PASSAGE}, OTHER_BRIDGE]
CUT_OFF = create_reply("The text", "length")


@pytest.fixture
def client(chat_server):
    with local(**chat_server.local_options) as client:
        yield client


def list_scores(items):
    return [item.score if item.HasField("score") else None for item in items]


def test_only_the_document_with_the_answer_gets_a_score(client):
    explanation = client.explain(QUESTION, documents=DOCUMENTS, verify=True)
    assert [(item.id, item.score) for item in explanation.documents] == [
        ("0", 0),
        ("kb-17", 1),
        ("2", 0),
    ]
    assert [source.text for source in explanation.sources] == [WEATHER, PASSAGE, OTHER_BRIDGE]
    assert (explanation.answer, explanation.regenerated) == ("Mara Voss", True)
    deletion = explanation.source_deletions[0]
    assert deletion.source_indices == [1]
    assert deletion.answer == explanation.no_context_answer == "The text does not say."
    assert "probability" not in json.dumps(to_dict(explanation)) + to_html(explanation)
    assert not explanation.HasField("context_log_ratio")


def test_scores_of_two_documents_are_their_shapley_values(client, chat_server):
    rng, words, names = random.Random(0), ["a1", "a2", "a3", "a4"], ["First.", "Second."]
    for _ in range(5):
        subsets = [subset for size in range(3) for subset in combinations(names, size)]
        counts = {subset: rng.randint(0, 4) for subset in subsets} | {tuple(names): 4}
        chat_server.respond = lambda prompt, counts=counts: " ".join(
            ["x", *words[: counts[tuple(name for name in names if name in prompt)]]]
        )
        expected = [
            sum(
                (counts[tuple(sorted((*subset, name)))] - counts[subset]) / 2 / comb(1, len(subset))
                for subset in subsets
                if name not in subset
            )
            / 4
            for name in names
        ]
        assert list_scores(client.explain("x?", documents=names).documents) == pytest.approx(
            expected
        )


def test_redundant_documents_share_the_score(client):
    explanation = client.explain(QUESTION, documents=[PASSAGE, WEATHER, PASSAGE])
    assert list_scores(explanation.documents) == [0.5, 0, 0.5]


def test_sentences_and_rows_are_scored_with_a_bounded_number_of_requests(client, chat_server):
    assert list_scores(client.explain(QUESTION, passage=PASSAGE).sources) == [1, 0]
    rows = [WEATHER] * (4 * MAX_GROUPS - 1) + [PASSAGE]
    chat_server.requests.clear()
    explanation = client.explain(QUESTION, table="\n".join(["Fact", *rows]).encode())
    assert list_scores(explanation.sources) == [0] * (4 * MAX_GROUPS - 4) + [0.25] * 4
    assert len(chat_server.requests) == 2 * MAX_GROUPS + 2
    assert "nats" not in to_html(explanation)


def test_focus_and_a_given_answer_select_what_is_scored(client, chat_server):
    given = client.explain(
        "Who built the Kell or Sarn bridge?", documents=DOCUMENTS, answer="Ivo Lenz"
    )
    assert (given.answer, list_scores(given.documents)) == ("Ivo Lenz", [0, -0.5, 0.5])
    chat_server.respond = lambda prompt: (
        find_builder(prompt) + " in mild weather" * (WEATHER in prompt)
    )
    assert list_scores(client.explain(QUESTION, documents=DOCUMENTS, focus="mild").documents) == [
        1,
        0,
        0,
    ]
    with pytest.raises(InvalidInput, match="not in the answer"):
        client.explain(QUESTION, documents=DOCUMENTS, focus="cold")


def test_failed_reply_is_not_a_changed_answer(client, chat_server):
    chat_server.respond = lambda prompt: "Mara Voss" if PASSAGE in prompt else CUT_OFF
    explanation = client.explain(QUESTION, documents=DOCUMENTS, verify=True)
    assert list_scores(explanation.documents) == [0, None, 0]
    assert not explanation.HasField("no_context_answer")
    assert "No score for 1 source" in to_html(explanation)


def test_outage_during_regeneration_fails_the_explanation(client, chat_server):
    chat_server.respond = lambda prompt: "Mara Voss" if PASSAGE in prompt else create_error(500)
    with pytest.raises(InternalError, match="HTTP 500"):
        client.explain(QUESTION, documents=DOCUMENTS)


def test_explanation_is_not_cached_because_the_weights_can_change(client, chat_server):
    assert client.explain(QUESTION, documents=[]).answer == "The text does not say."
    chat_server.respond = lambda _: "Ivo Lenz"
    assert client.explain(QUESTION, documents=[]).answer == "Ivo Lenz"


@pytest.mark.parametrize(
    ("answer", "reply", "expected"),
    [
        ("Mara Voss built the Kell bridge.", "It does not say who built the Kell bridge.", 0),
        ("Mara Voss", "It was mara voss.", 1),
        ("1.5 km", "15 km", 0.5),
        ("The Kell bridge", "The Sarn bridge", 0.5),
        ("It was built by Mara Voss.", "It was built by the army.", 0),
        ("It is refundable.", "It is not refundable.", 0),
        ("14 days", "Fourteen days.", 1),
        ("No.", "No, it is not.", 1),
        ("No.", "Yes.", 0),
        ("?", "!", 0),
    ],
)
def test_recall_counts_content_terms_that_the_question_lacks(answer, reply, expected):
    assert compute_recall(answer, reply, QUESTION) == pytest.approx(expected)


def test_command_prints_documents_and_usage_but_no_probability(chat_server, cli):
    passages = "--passage", WEATHER, "--passage", PASSAGE, "--attribute", "both"
    result = cli("explain", QUESTION, *passages, *chat_server.cli_options)
    assert "+1.00" in result.out
    assert "--attribution-model" in result.out
    assert not any(word in result.out for word in ("probability", "nats"))
    assert f"{len(chat_server.requests)} requests to the endpoint" in result.err


@pytest.fixture(scope="module")
def proxied(tiny_model):
    """A mock and a client, with separate model and attribution servers as in a deployment."""
    with ChatServer() as mock:
        model = ModelSettings(
            **mock.local_options, attribution_model=tiny_model("llama"), device="cpu"
        )
        with (
            serve_in_background(ServerSettings("model", model, "127.0.0.1:0")) as upstream,
            serve_in_background(ServerSettings(upstreams={"hosted": upstream.address})) as server,
            Client(server.address) as client,
        ):
            yield mock, client


@pytest.mark.parametrize("focus", [None, "Voss"])
def test_proxy_scores_equal_its_own_scores_of_that_answer(focus, proxied, tiny_client, tiny_model):
    actual = proxied[1].explain(QUESTION, documents=DOCUMENTS, focus=focus)
    expected = tiny_client("llama").explain(
        QUESTION, documents=DOCUMENTS, answer="Mara Voss", focus=focus
    )
    assert (actual.answer, actual.model) == ("Mara Voss", "hosted")
    assert actual.attribution_model == tiny_model("llama")
    assert actual.probability == pytest.approx(expected.probability, rel=1e-3, abs=0)
    for name in ("words", "sources", "documents"):
        scores = [[item.score for item in getattr(side, name)] for side in (actual, expected)]
        assert scores[0] == pytest.approx(scores[1], rel=1e-2, abs=0)
    assert actual.baseline_answer == actual.no_context_answer == "The text does not say."
    assert not actual.trust.HasField("question_reliance")
    assert "those of the proxy" in to_html(actual)


def test_verify_asks_the_remote_model_after_each_real_deletion(proxied, monkeypatch):
    mock, client = proxied
    monkeypatch.setattr(
        mock,
        "respond",
        lambda prompt: "Voss" if QUESTION in prompt and PASSAGE in prompt else prompt,
    )
    explanation = client.explain(QUESTION, passage=PASSAGE, attribute="both", verify=True)
    assert (len(explanation.deletions), len(explanation.source_deletions)) == (4, 2)
    for deletion in explanation.deletions:
        assert deletion.answer.endswith(f"Question: {deletion.question}".strip())
    for deletion in explanation.source_deletions:
        is_kept = [source.text in deletion.answer for source in explanation.sources]
        assert is_kept == [index not in deletion.source_indices for index in range(2)]


def test_verify_reports_a_failed_reply_as_a_failure(proxied, monkeypatch):
    mock, client = proxied
    monkeypatch.setattr(
        mock,
        "respond",
        lambda prompt: "Voss" if QUESTION in prompt and PASSAGE in prompt else CUT_OFF,
    )
    explanation = client.explain(QUESTION, passage=PASSAGE, attribute="both", verify=True)
    for deletion in (*explanation.deletions, *explanation.source_deletions):
        assert (deletion.answer, "cut off" in deletion.failure) == ("", True)
    assert "(failed: the reply was cut off" in to_html(explanation)


def test_extractive_model_is_refused_as_a_proxy(chat_server, tiny_model):
    options = chat_server.local_options | {"attribution_model": tiny_model("bert")}
    with pytest.raises(InvalidInput, match="cannot score free text"), local(**options):
        pass
