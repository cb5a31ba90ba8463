import json
from contextlib import ExitStack
from pathlib import Path

import pytest
from torch import nn

from askwhy import InvalidInput
from askwhy_server import local
from tests import fault_models
from tests.tiny import PASSAGE, QUESTION, draw_image


def test_example_network_is_under_60_lines_and_its_answer_is_explained(cli):
    assert len(Path("examples/sentence_picker.py").read_text().splitlines()) < 60
    result = cli(
        *("explain", "Who repaired it?", "--passage-file", "examples/bridge.txt", "--json"),
        *("--model", "examples.sentence_picker:build"),
    )
    explanation = json.loads(result.out)
    assert explanation["answer"] == "Ivo Brandt repaired it in 1954."
    assert max(explanation["words"], key=lambda word: word["score"])["text"] == "repaired"


@pytest.mark.parametrize("step_count", [7, 50, 101, 1024, None])
def test_linear_network_scores_equal_weight_times_input_minus_baseline(step_count):
    network = fault_models.Linear()
    embeddings = network.embedding.weight[:, 0].tolist()
    token_ids = [token_id for token_id, _, _ in network.tokenize(QUESTION)]
    expected = [0.01 * (embeddings[token_id] - embeddings[0]) for token_id in token_ids]
    with local("tests.fault_models:Linear") as client:
        explanation = client.explain(QUESTION, passage=PASSAGE, steps=step_count)
    assert [word.score for word in explanation.words] == pytest.approx(expected, abs=1e-6)
    assert explanation.converged


def test_verify_reports_the_prediction_after_each_word_deletion():
    with local("tests.fault_models:Linear") as client:
        explanation = client.explain(QUESTION, passage=PASSAGE, verify=True)
        deletions = explanation.deletions
        questions = [deletion.question for deletion in deletions]
        predictions = client.predict_many(questions, passage=PASSAGE)
    words = [word for word in explanation.words if word.text != "?"]
    top_words = sorted(words, key=lambda word: -word.score)[:2]
    assert [deletion.word for deletion in deletions if deletion.top] == top_words
    assert [deletion.top for deletion in deletions] == [True, True, False, False]
    for deletion, expected in zip(deletions, predictions, strict=True):
        assert deletion.word.text not in deletion.question
        assert deletion.answer == expected.answer
        assert deletion.probability == pytest.approx(expected.probability)


def test_answer_argument_must_match_a_class():
    with local("tests.fault_models:Linear") as client:
        predicted = client.explain(QUESTION, passage=PASSAGE)
        alternative = client.explain(QUESTION, passage=PASSAGE, answer="it spans the orn river.")
        with pytest.raises(InvalidInput, match="not among"):
            client.explain(QUESTION, passage=PASSAGE, answer="Paris")
    assert alternative.probability == pytest.approx(1 - predicted.probability)
    expected_scores = [-word.score for word in predicted.words]
    assert [word.score for word in alternative.words] == pytest.approx(expected_scores, abs=1e-5)


def test_network_accepts_table_and_image_contexts():
    with local("tests.fault_models:Tabular") as client:
        table = [["Name", "Year"], ["Orn", 1924], ["Kell", 1911]]
        assert client.explain("Kell 1911", table=table).answer == "Kell 1911"
    with local("tests.fault_models:Visual") as client:
        assert client.explain("What color?", image=draw_image("blue")).answer == "blue"


def test_integer_class_labels_are_converted_to_strings(monkeypatch):
    monkeypatch.setattr(fault_models.Visual, "answers", lambda self, image: range(3))
    with local("tests.fault_models:Visual") as client:
        assert client.explain("What color?", image=draw_image("blue")).answer == "2"


def test_forward_that_returns_a_tuple_raises_invalid_input(monkeypatch):
    monkeypatch.setattr(
        fault_models.FaultFree, "forward", lambda self, embeddings, *_: (embeddings,) * 2
    )
    with (
        local("tests.fault_models:FaultFree") as client,
        pytest.raises(InvalidInput, match="one tensor"),
    ):
        client.explain(QUESTION, passage=PASSAGE)


def test_network_state_is_restored_when_the_server_stops(monkeypatch):
    network = fault_models.FaultFree().train()
    network.unused_layer = layer = nn.Linear(300, 300)  # Large enough to become a OneDnnLinear.
    network.embedding.requires_grad_(False)
    requires_grad_flags = [parameter.requires_grad for parameter in network.parameters()]
    attribute_names = set(vars(layer))
    monkeypatch.setattr(fault_models, "get_shared_network", lambda: network, raising=False)
    with local("tests.fault_models:get_shared_network") as client:
        client.explain(QUESTION, passage=PASSAGE)
        assert not network.training
    assert all(module.training for module in network.modules())
    assert [parameter.requires_grad for parameter in network.parameters()] == requires_grad_flags
    assert (type(layer), set(vars(layer))) == (nn.Linear, attribute_names)


def test_network_shared_by_two_servers_is_restored_when_the_last_stops(monkeypatch):
    network = fault_models.FaultFree().train()
    monkeypatch.setattr(fault_models, "get_shared_network", lambda: network, raising=False)
    with ExitStack() as first_server, ExitStack() as second_server:
        first = first_server.enter_context(local("tests.fault_models:get_shared_network"))
        expected = first.predict(QUESTION, passage=PASSAGE)
        second = second_server.enter_context(local("tests.fault_models:get_shared_network"))
        second.describe()
        first_server.close()
        assert not network.training
        assert second.predict(QUESTION, passage=PASSAGE) == expected
    assert network.training
    assert all(parameter.requires_grad for parameter in network.parameters())
