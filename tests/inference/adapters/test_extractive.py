import numpy as np
import pytest

from askwhy import InvalidInput
from askwhy.v1.model_pb2 import GradientsRequest, Query
from askwhy.v1.types_pb2 import Context
from askwhy_server.attribution.feature_groups import group_features
from askwhy_server.inference.config import ModelSettings
from askwhy_server.loading.loader import load_model
from benchmarks.speed.stock import IntegrationRule, StockExtractive
from tests.tiny import PASSAGE, QUESTION

FAMILIES = ["bert", "distilbert", "roberta", "xlm_roberta"]


def get_word_scores(explanation):
    return np.array([word.score for word in explanation.words])


@pytest.mark.parametrize("family", FAMILIES)
def test_scores_match_captum_on_the_stock_model(family, tiny_model, tiny_client):
    client, question = tiny_client(family), "Didn't Zoë's 🌉 outlast Kellbrückenstraße?"
    actual = client.explain(question, passage=PASSAGE, steps=24)
    stock_model = StockExtractive(tiny_model(family), may_abstain=actual.no_answer)
    expected = stock_model.explain(
        question, Context(passage=PASSAGE), IntegrationRule("riemann_middle", 24)
    )
    groups = group_features(question, client.predict(question, passage=PASSAGE).features)
    assert actual.answer == expected.answer
    assert actual.probability == pytest.approx(expected.probability, rel=1e-4)
    assert get_word_scores(actual) == pytest.approx(expected.token_scores @ groups.matrix, abs=2e-6)
    assert all(word.text == question[word.start : word.end] for word in actual.words)
    assert len(actual.words) == 6


@pytest.mark.parametrize("family", [*FAMILIES, "longformer", "bart"])
def test_adaptive_quadrature_is_within_tolerance_of_200_steps(family, tiny_client):
    client = tiny_client(family)
    explanation = client.explain(QUESTION, passage=PASSAGE)
    scores = get_word_scores(explanation)
    expected_scores = get_word_scores(client.explain(QUESTION, passage=PASSAGE, steps=200))
    assert np.abs(scores - expected_scores).sum() <= 0.02 * max(0.01, np.abs(expected_scores).sum())
    probability_change = explanation.probability - explanation.baseline_probability
    assert scores.sum() == pytest.approx(probability_change, abs=1e-6)
    assert explanation.converged
    assert explanation.evaluations < 40


@pytest.mark.parametrize(
    ("family", "question"), [("bert", "[PAD] [SEP]"), ("roberta", "<pad> </s>")]
)
def test_special_tokens_in_a_question_are_tokenized_as_text(family, question, tiny_client):
    prediction = tiny_client(family).predict(question, passage=f"{question} {PASSAGE}")
    assert max(feature.end - feature.start for feature in prediction.features) <= 3
    assert tiny_client(family).explain(question, passage=PASSAGE).words[0].score != 0


def test_answer_argument_selects_the_explained_span(tiny_client):
    client = tiny_client("bert")
    forced = client.explain(QUESTION, passage=PASSAGE, answer="the  ORN river")
    assert forced.answer == PASSAGE[forced.span.start : forced.span.end] == "the Orn river"
    predicted = client.explain(QUESTION, passage=PASSAGE)
    assert forced.probability < predicted.probability
    repeated = client.explain(QUESTION, passage=PASSAGE, answer=predicted.answer)
    assert repeated.words == predicted.words
    for missing_answer in ("Ivo Brandt", "rid"):
        with pytest.raises(InvalidInput, match="answer does not occur"):
            client.explain(QUESTION, passage=PASSAGE, answer=missing_answer)


def test_span_in_the_last_window_has_offsets_into_the_full_passage(tiny_client):
    passage = "The weather was mild. " * 300 + PASSAGE
    explanation = tiny_client("roberta").explain(QUESTION, passage=passage, answer="Mara Voss")
    assert (explanation.span.start, explanation.span.end) == (6600, 6609)
    probability_change = explanation.probability - explanation.baseline_probability
    assert get_word_scores(explanation).sum() == pytest.approx(probability_change, rel=1e-3)


@pytest.mark.parametrize(
    ("question", "passage", "expected_message"),
    [
        ("x " * 300, PASSAGE, "question has 300 tokens; the limit is 256"),
        ("\u200b", PASSAGE, "question is empty"),
        (QUESTION, "\u200b", "passage is empty"),
    ],
)
def test_input_with_zero_or_too_many_tokens_is_rejected(
    question, passage, expected_message, tiny_client
):
    with pytest.raises(InvalidInput, match=expected_message):
        tiny_client("bert").explain(question, passage=passage)


def test_padding_sensitive_model_is_not_padded(tiny_client):
    client = tiny_client("convbert")
    batched_prediction, _ = client.predict_many(["Who?", QUESTION], passage=PASSAGE)
    assert batched_prediction == client.predict("Who?", passage=PASSAGE)


@pytest.mark.parametrize("answer", [None, "Mara Voss"])
@pytest.mark.parametrize(("model", "alphas"), [("bert", [0, 1]), ("qanet", [0, 0.3, 0.6, 1])])
def test_gradients_from_the_prediction_passes_equal_separate_ones(
    model, alphas, answer, tiny_model
):
    source = model if model == "qanet" else tiny_model(model)
    runner = load_model(source, ModelSettings(device="cpu"))
    context, baseline = Context(passage=PASSAGE), Query(question=QUESTION, baseline=True)
    (actual, actual_baseline), (expected, expected_baseline) = (
        runner.predict_sync(
            context, [Query(question=QUESTION, answer=answer, positions=positions), baseline]
        )
        for positions in (alphas, [])
    )
    request = GradientsRequest(
        context=context, question=QUESTION, target=expected.target, positions=alphas
    )
    gradients = runner.run_sync(runner.preprocess_gradients(request))
    assert (actual.target, actual_baseline.target) == (expected.target, expected_baseline.target)
    assert actual.gradients.slopes == pytest.approx(gradients.slopes, abs=1e-4)
    assert actual.gradients.log_probabilities == pytest.approx(
        gradients.log_probabilities, abs=1e-5
    )
