import pytest

from askwhy import InvalidInput
from askwhy.requests import make_context
from askwhy_server import local
from askwhy_server.attribution.feature_groups import group_features
from benchmarks.speed.stock import IntegrationRule, load_stock_explainer
from tests.tiny import PASSAGE, QUESTION, draw_image

CONTEXTS = {family: {"passage": PASSAGE} for family in ("llama", "mistral", "gpt2", "t5")}
CONTEXTS["blip"] = {"image": draw_image()}


@pytest.mark.parametrize("family", CONTEXTS)
def test_scores_match_captum_on_the_stock_model(family, tiny_model, tiny_client):
    client, context = tiny_client(family), make_context(**CONTEXTS[family])
    actual = client.explain(QUESTION, context=context, steps=16)
    stock_model = load_stock_explainer(
        tiny_model(family), actual.baseline, may_abstain=False, max_tokens=4
    )
    expected = stock_model.explain(QUESTION, context, IntegrationRule("riemann_middle", 16))
    groups = group_features(QUESTION, client.predict(QUESTION, context=context).features)
    assert actual.answer == expected.answer
    assert actual.probability == pytest.approx(expected.probability, rel=1e-3)
    expected_scores = expected.token_scores @ groups.matrix
    tolerance = 1e-3 * abs(expected_scores).sum()
    assert [word.score for word in actual.words] == pytest.approx(expected_scores, abs=tolerance)


@pytest.mark.parametrize("family", CONTEXTS)
def test_padded_batch_matches_unbatched_predictions(family, tiny_client):
    client, questions = tiny_client(family), ["Who?", QUESTION, "What color is the ball?"]
    predictions = client.predict_many(questions, **CONTEXTS[family])
    for question, actual in zip(questions, predictions, strict=True):
        expected = client.predict(question, **CONTEXTS[family])
        assert actual.target == expected.target
        assert actual.probability == pytest.approx(expected.probability, rel=1e-3)


@pytest.mark.parametrize("family", CONTEXTS)
def test_forced_answer_satisfies_completeness(family, tiny_client):
    explanation = tiny_client(family).explain(QUESTION, answer="red", **CONTEXTS[family])
    assert explanation.answer == "red"
    assert explanation.converged and not explanation.truncated
    score_sum = sum(word.score for word in explanation.words)
    probability_change = explanation.probability - explanation.baseline_probability
    assert score_sum == pytest.approx(probability_change, rel=1e-3)


def test_padding_token_is_the_baseline_unless_it_is_the_end_of_turn_token(tiny_client):
    assert tiny_client("llama").describe().baseline != "<|im_end|>"
    assert tiny_client("t5").explain(QUESTION, passage=PASSAGE).baseline == "<pad>"


@pytest.mark.parametrize("prompt", ["{question} {a} {context}", "Text {context} Q {question}"])
@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_custom_prompt_changes_the_fingerprint_and_only_question_words_are_scored(
    family, prompt, tiny_model, tiny_client
):
    with local(tiny_model(family), prompt=prompt, max_answer_tokens=4) as client:
        explanation = client.explain(QUESTION, passage=PASSAGE)
    expected_words = ["Who", "built", "the", "Kell", "bridge", "?"]
    assert [word.text for word in explanation.words] == expected_words
    assert all(word.score for word in explanation.words)
    assert explanation.fingerprint != tiny_client(family).describe().fingerprint


def test_verify_scores_a_truncated_answer_without_a_stop_token(tiny_client):
    client = tiny_client("t5")
    explanation = client.explain(QUESTION, passage=PASSAGE, verify=True)
    same_answer_deletion = next(
        deletion for deletion in explanation.deletions if deletion.answer == explanation.answer
    )
    expected = client.predict(same_answer_deletion.question, passage=PASSAGE)
    assert explanation.truncated
    assert same_answer_deletion.probability == pytest.approx(expected.probability, rel=1e-3)


def test_table_rows_and_csv_bytes_are_formatted_as_the_same_text(tiny_client):
    client = tiny_client("t5")
    contexts = [
        {"table": [["Name", "Year"], ["Kell", 1911], ["Orn", 1924]]},
        {"table": "\ufeffBridges\r\n\r\nName;Year\r\nKell;1911\r\nOrn;1924\r\n".encode()},
        {"passage": "Name | Year\nKell | 1911\nOrn | 1924"},
    ]
    assert len({client.predict(QUESTION, **context).probability for context in contexts}) == 1


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_context_over_the_token_limit_is_rejected_instead_of_truncated(family, tiny_client):
    table = [["Name", "Year"], *[["Kell", year] for year in range(700)]]
    for context in ({"passage": PASSAGE * 60}, {"table": table}):
        with pytest.raises(InvalidInput, match="reads at most 512; shorten the context"):
            tiny_client(family).explain(QUESTION, **context)
