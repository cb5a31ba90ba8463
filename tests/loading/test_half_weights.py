"""Runs the GPU's handling of 16-bit language models on the CPU."""

import numpy as np
import peft
import pytest
import torch
import transformers as hf

from askwhy.errors import InvalidInput
from askwhy.v1.model_pb2 import GradientsRequest, Query
from askwhy_server.context.kinds import parse_context
from askwhy_server.inference.backends import mixed_precision
from askwhy_server.inference.backends.devices import CPU
from askwhy_server.inference.config import ModelSettings
from askwhy_server.inference.runner import ModelRunner
from askwhy_server.loading.backend_factory import create_gpu_backend
from askwhy_server.loading.loader import load_adapter, load_model
from tests import tiny
from tests.loading.test_architectures import (
    CONTEXT,
    DECODERS,
    ENCODER_DECODERS,
    PROMPT,
    save_random_model,
)

SETTINGS = ModelSettings(device="cpu", prompt=PROMPT, max_answer_tokens=4)


def save_bfloat16_model(directory, model_type="llama", gate_scale=1):
    model_class = hf.AutoModelForCausalLM if model_type in DECODERS else hf.AutoModelForSeq2SeqLM
    options = (DECODERS | ENCODER_DECODERS)[model_type] | {"forced_eos_token_id": None}
    options |= {"initializer_range": 0.1, "init_std": 0.1}
    tokenizer = tiny.train_chat_tokenizer()
    model = save_random_model(directory, model_class, model_type, options, tokenizer).bfloat16()
    for name, weight in model.named_parameters():
        if "gate_proj" in name or "up_proj" in name:
            weight.data *= gate_scale
    model.save_pretrained(directory)
    return model


def load_half_runner(directory, precision="auto"):
    adapter = load_adapter(str(directory), SETTINGS)
    return ModelRunner("model", adapter, create_gpu_backend("model", adapter, CPU, precision))


def compute_slopes(runner, prediction, sources=()):
    request = GradientsRequest(
        context=CONTEXT,
        question=tiny.QUESTION,
        target=prediction.target,
        positions=[0.5, 1],
        sources=sources,
    )
    return np.array(runner.run_sync(runner.preprocess_gradients(request)).slopes)


def assert_matches_float32(runner, directory):
    reference = load_model(str(directory), SETTINGS)
    runner.adapter.baseline_id = reference.adapter.baseline_id
    (actual,), (expected,) = (
        r.predict_sync(CONTEXT, [Query(question=tiny.QUESTION)]) for r in (runner, reference)
    )
    assert actual.target == expected.target
    assert actual.log_probability == pytest.approx(expected.log_probability, abs=0.02)
    sentences = parse_context(CONTEXT).list_sources()
    for sources in [(), sentences][: 1 + runner.capabilities.source_gradients]:
        slopes, expected_slopes = (
            compute_slopes(r, expected, sources) for r in (runner, reference)
        )
        assert np.abs(slopes - expected_slopes).sum() < 0.02 * np.abs(expected_slopes).sum()


@pytest.mark.parametrize(
    "model_type", ["llama", "mixtral", "qwen3", "gemma2", "gemma4_text", "gpt2", "bloom", "t5"]
)
def test_float16_weights_are_one_copy_and_match_float32(model_type, tmp_path):
    stored_model = save_bfloat16_model(tmp_path, model_type)
    runner = load_half_runner(tmp_path)
    assert runner.backend.runtime == "torch cpu float16 weights"
    actual_bytes, stored_bytes = (
        sum(weight.nbytes for weight in model.parameters())
        for model in (runner.backend.network, stored_model)
    )
    assert actual_bytes <= 1.1 * stored_bytes
    assert_matches_float32(runner, tmp_path)


def test_model_that_overflows_float16_keeps_its_bfloat16_weights(tmp_path):
    stored_model = save_bfloat16_model(tmp_path, gate_scale=1024)
    runner = load_half_runner(tmp_path)
    assert runner.backend.runtime == "torch cpu bfloat16 weights"
    torch.testing.assert_close(
        runner.backend.network.model.lm_head.weight, stored_model.lm_head.weight, rtol=0, atol=1e-7
    )
    assert 0 < runner.predict_sync(CONTEXT, [Query(question=tiny.QUESTION)])[0].probability < 1
    with pytest.raises(InvalidInput, match="overflows in float16; use --precision bfloat16"):
        load_half_runner(tmp_path, "float16")


def test_bfloat16_answers_as_stock_transformers_in_bfloat16(tmp_path):
    model, tokenizer = save_bfloat16_model(tmp_path), hf.AutoTokenizer.from_pretrained(tmp_path)
    content = PROMPT.format(context=tiny.PASSAGE, question=tiny.QUESTION)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True, return_tensors="pt"
    )
    expected_ids = model.generate(**inputs, max_new_tokens=4)[0, -4:].tolist()
    runner = load_half_runner(tmp_path, "bfloat16")
    (prediction,) = runner.predict_sync(CONTEXT, [Query(question=tiny.QUESTION)])
    assert runner.backend.runtime == "torch cpu bfloat16 weights"
    assert list(prediction.target.ids) == expected_ids


def test_overflowing_gradients_are_repeated_without_loss_scaling(tmp_path, monkeypatch):
    save_bfloat16_model(tmp_path)
    monkeypatch.setattr(mixed_precision, "LOSS_SCALE", 1e9)
    assert_matches_float32(load_half_runner(tmp_path), tmp_path)


def test_lora_adapter_is_applied_without_merging(tmp_path):
    model = save_bfloat16_model(tmp_path)
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    peft.get_peft_model(model, config).save_pretrained(tmp_path)
    assert_matches_float32(load_half_runner(tmp_path), tmp_path)


def test_bfloat16_is_refused_for_other_families(tiny_model):
    adapter = load_adapter(tiny_model("bert"), ModelSettings())
    with pytest.raises(InvalidInput, match="bfloat16 is for language models"):
        create_gpu_backend("model", adapter, CPU, "bfloat16")
