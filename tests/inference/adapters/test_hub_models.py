"""Tests that require trained weights from the Hugging Face hub."""

import numpy as np
import pytest
import torch
import transformers as hf

from askwhy_server import local
from askwhy_server.context.image import read_image
from tests.tiny import PASSAGE, QUESTION, draw_image

pytestmark = pytest.mark.hub
LONG_PASSAGE = "The weather was mild. " * 300 + PASSAGE


def test_default_model_answers_correctly_with_scores_within_tolerance():
    with local() as client:
        explanation = client.explain(QUESTION, passage=PASSAGE)
        reference = client.explain(QUESTION, passage=PASSAGE, steps=160)
        windowed = client.explain(QUESTION, passage=LONG_PASSAGE)
        assert not client.predict("What does a ticket cost?", passage=PASSAGE).no_answer
    assert (explanation.answer, explanation.baseline) == ("Mara Voss", "[PAD]")
    assert not explanation.trust.same_as_baseline
    scores = np.array([word.score for word in explanation.words])
    expected_scores = np.array([word.score for word in reference.words])
    relative_error = np.abs(scores - expected_scores).sum() / np.abs(expected_scores).sum()
    assert relative_error <= explanation.error_estimate <= 0.02
    assert explanation.evaluations <= 20
    assert windowed.answer == LONG_PASSAGE[windowed.span.start : windowed.span.end] == "Mara Voss"


def test_squad2_no_answer_prediction_satisfies_completeness():
    with local("deepset/tinyroberta-squad2") as client:
        explanation = client.explain("What does a ticket cost?", passage=PASSAGE)
        assert client.predict(QUESTION, passage=LONG_PASSAGE).answer == "Mara Voss"
        forced_no_answer = client.explain(QUESTION, passage=PASSAGE, answer="")
    assert explanation.answer == ""
    assert explanation.no_answer and explanation.converged and not explanation.HasField("span")
    score_sum = sum(word.score for word in explanation.words)
    probability_change = explanation.probability - explanation.baseline_probability
    assert score_sum == pytest.approx(probability_change, abs=1e-5)
    assert forced_no_answer.no_answer
    assert forced_no_answer.probability < 0.01


def test_vision_language_model_matches_transformers_generate(tmp_path):
    source = "HuggingFaceTB/SmolVLM-256M-Instruct"
    # Without image splitting the model encodes 1 tile instead of 17.
    processor = hf.AutoProcessor.from_pretrained(source, backend="pil", do_image_splitting=False)
    model = hf.AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32)
    processor.save_pretrained(tmp_path)
    model.save_pretrained(tmp_path)
    question = "What color is the circle?"
    message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}
    prompt = processor.apply_chat_template([message], add_generation_prompt=True)
    inputs = processor(text=prompt, images=[read_image(draw_image())], return_tensors="pt")
    output = model.generate(
        **inputs, max_new_tokens=8, output_logits=True, return_dict_in_generate=True
    )
    expected_probability = torch.cat(output.logits).softmax(-1).max(-1).values.prod().item()
    expected_ids = output.sequences[0, inputs["input_ids"].shape[1] :]

    with local(tmp_path, prompt="{question}", max_answer_tokens=8) as client:
        explanation = client.explain(question, image=draw_image())
    assert explanation.answer == processor.decode(expected_ids, skip_special_tokens=True).strip()
    assert "red" in explanation.answer.lower()
    assert explanation.probability == pytest.approx(expected_probability, rel=1e-3)
    assert explanation.converged
