"""QANet inference, with the bundled weights."""

from unicodedata import normalize

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from askwhy.errors import InvalidInput
from askwhy.v1.model_pb2 import GradientsRequest, Query
from askwhy.v1.types_pb2 import Context
from askwhy_server import local
from askwhy_server.attribution.model_checks import run_model_checks
from askwhy_server.context.probes import ANSWERS_BY_QUESTION, PASSAGE
from askwhy_server.inference.backends.torch_backend import TorchBackend
from askwhy_server.inference.config import ModelSettings
from askwhy_server.inference.runner import ModelRunner
from askwhy_server.loading.loader import load_adapter
from askwhy_server.reference_models import get_bundled_directory
from askwhy_server.reference_models.qanet.words import PAD_TOKEN, Vocabulary, find_token_offsets
from benchmarks.speed.stock import IntegrationRule, load_stock_explainer

QUESTION = "Who built the Kell bridge?"


@pytest.fixture(scope="module")
def client():
    with local("qanet", device="cpu") as local_client:
        yield local_client


@pytest.fixture(scope="module")
def adapter():
    return load_adapter("qanet", ModelSettings())


def test_bundle_has_model_card_and_is_under_size_limit():
    files = {path.name: path.stat().st_size for path in get_bundled_directory("qanet").iterdir()}
    assert files.keys() == {"README.md", "network.json", "weights.safetensors"}
    assert sum(files.values()) <= 15_000_000


def test_bundled_model_answers_from_passage(client):
    questions = [QUESTION, "When was the bridge built?", "Which river does it span?"]
    predictions = client.predict_many(questions, passage=PASSAGE)
    answers = [prediction.answer.removesuffix(" river") for prediction in predictions]
    assert answers == ["Mara Voss", "1911", "Orn"]


def test_scores_match_captum_on_unoptimized_forward_pass(client):
    rule = IntegrationRule("riemann_middle", 16)
    expected = load_stock_explainer("qanet", "", False).explain(
        QUESTION, Context(passage=PASSAGE), rule
    )
    explanation = client.explain(QUESTION, passage=PASSAGE, steps=16)
    assert (explanation.answer, explanation.probability) == (
        expected.answer,
        pytest.approx(expected.probability, 1e-4),
    )
    assert [word.score for word in explanation.words] == pytest.approx(
        expected.token_scores, abs=1e-4
    )


def test_model_checks_pass(client):
    checks = run_model_checks(client, Context(passage=PASSAGE), list(ANSWERS_BY_QUESTION))
    assert [check.name for check in checks if not check.passed] == []


def test_baseline_prediction_is_independent_of_question_words(adapter):
    runner = ModelRunner("qanet", adapter, TorchBackend(adapter.load_network()))
    queries = [
        Query(question=text, baseline=True) for text in (QUESTION, "When did Orn freeze over?")
    ]
    first, second = runner.predict_sync(Context(passage=PASSAGE), queries)
    assert (first.answer, first.probability) == (
        second.answer,
        pytest.approx(second.probability, 1e-5),
    )


def test_scaling_embedding_tables_scales_embedding_output(adapter):
    embedding = adapter.load_network().embedding.eval().requires_grad_(False)
    words = [
        torch.from_numpy(array)[None] for array in adapter.vocabulary.encode(["the", PAD_TOKEN])
    ]
    unscaled = embedding(*words)[0, :, embedding.trigram_size :]
    for table in (embedding.vectors, embedding.characters.weight, embedding.learned.weight):
        table *= 0.5
    assert torch.allclose(embedding(*words)[0, :, embedding.trigram_size :], unscaled / 2)
    assert not embedding(*words)[0, 1].any()


def test_passage_is_encoded_once_for_all_questions_and_alphas(adapter):
    network, lengths = adapter.load_network(), []
    network.embedding_encoder.register_forward_hook(
        lambda _, __, output: lengths.append(output.shape[1])
    )
    runner, context = ModelRunner("qanet", adapter, TorchBackend(network)), Context(passage=PASSAGE)
    for question in ANSWERS_BY_QUESTION:
        (prediction,) = runner.predict_sync(context, [Query(question=question)])
        request = GradientsRequest(
            context=context, question=question, target=prediction.target, positions=[0.2, 0.9]
        )
        runner.run_sync(runner.preprocess_gradients(request))
    assert lengths.count(len(find_token_offsets(PASSAGE)) + 1) == 1


def test_answer_in_last_window_of_long_passage_is_predicted(client):
    passage = "The weather was mild. " * 300 + PASSAGE
    explanation = client.explain(QUESTION, passage=passage)
    assert explanation.answer == "Mara Voss"
    assert explanation.converged
    assert client.predict(QUESTION, passage=passage).span.start == passage.index("Mara")


def test_unknown_words_are_matched_by_trigrams(client):
    passage = "The Zorblaxt was built in 1924. The Quivnetz was built in 1911."
    for name, year in (("Zorblaxt", "1924"), ("Quivnetz", "1911")):
        assert client.predict(f"When was the {name} built?", passage=passage).answer == year


@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_prediction_is_independent_of_question_unicode_form(client, form):
    passage = "The Café Müller was opened by José Núñez. The Café Zoë was opened by René Dubois."
    questions = [
        normalize(question_form, "Who opened Café Zoë?") for question_form in ("NFC", "NFD")
    ]
    first, second = client.predict_many(questions, passage=normalize(form, passage))
    assert first.answer == second.answer == normalize(form, "René Dubois")
    assert first.probability == pytest.approx(second.probability, rel=1e-4)


def test_word_scores_satisfy_completeness_for_unicode_question(client):
    question = "Didn't Zoë's 🌉 outlast Kellbrückenstraße? [PAD] 橋"
    explanation = client.explain(question, passage=PASSAGE)
    assert [question[word.start : word.end] for word in explanation.words] == [
        w.text for w in explanation.words
    ]
    total = sum(word.score for word in explanation.words)
    assert total == pytest.approx(
        explanation.probability - explanation.baseline_probability, abs=1e-4
    )


def test_empty_question_prediction_is_independent_of_batch(adapter):
    runner = ModelRunner("qanet", adapter, TorchBackend(adapter.load_network()))
    context = Context(passage="Orn")
    (unbatched,) = runner.predict_sync(context, [Query(question="")])
    batched, _ = runner.predict_sync(context, [Query(question=""), Query(question=QUESTION)])
    assert (unbatched.answer, list(unbatched.features)) == ("Orn", [])
    assert batched.probability == pytest.approx(unbatched.probability, rel=1e-4)


def test_empty_answer_is_rejected_if_model_cannot_abstain(client):
    with pytest.raises(InvalidInput, match="always gives a span"):
        client.explain(QUESTION, passage=PASSAGE, answer="")


def test_tokenization_matches_glove():
    text = "Voss’s didn't pay $1,500.25 (well-known)."
    tokens = "Voss ’s did n't pay $ 1,500.25 ( well - known ) ."
    assert [text[start:end] for start, end in find_token_offsets(text)] == tokens.split()


@given(st.text())
def test_tokens_cover_every_non_whitespace_character(text):
    tokens = [text[start:end] for start, end in find_token_offsets(text)]
    assert "".join("".join(tokens).split()) == "".join(text.split())
    assert len(Vocabulary([]).encode([*tokens, PAD_TOKEN]).characters) == len(tokens) + 1


def test_vocabulary_lookup_falls_back_to_normalized_word():
    words = Vocabulary(["us", "US", "'s"]).encode(["US", "Us", "’s", "them"])
    assert words.ids.tolist() == [2, 1, 3, 0]
    assert np.array_equal(words.trigrams[0], words.trigrams[1])
