"""LoRA adapters, quantized weights and revisions."""

import json
import shutil

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from askwhy import AskwhyError, InvalidInput
from askwhy_server import local
from tests import tiny
from tests.loading.test_architectures import save_random_model


def predict_with(directory, **options):
    with local(directory, device="cpu", max_answer_tokens=4, **options) as client:
        prediction = client.predict(tiny.QUESTION, passage=tiny.PASSAGE)
        return prediction, client.describe().fingerprint


@pytest.mark.parametrize("is_beside_base", [False, True])
def test_lora_adapter_is_applied(is_beside_base, tiny_model, tmp_path):
    base, adapter, merged = tiny_model("llama"), tmp_path / "adapter", tmp_path / "merged"
    if is_beside_base:
        shutil.copytree(base, adapter)
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["v_proj"], lora_alpha=32, init_lora_weights=False)
    model = peft.get_peft_model(hf.AutoModelForCausalLM.from_pretrained(base), config)
    model.save_pretrained(adapter)
    shutil.copytree(base, merged)
    model.merge_and_unload().save_pretrained(merged)
    (actual, fingerprint), (expected, _) = predict_with(adapter), predict_with(merged)
    base_prediction, base_fingerprint = predict_with(base)
    assert actual.target == expected.target != base_prediction.target
    assert actual.probability == pytest.approx(expected.probability, rel=1e-4)
    assert fingerprint != base_fingerprint


@pytest.mark.parametrize(
    ("added_rows", "options"),
    [
        (0, {"target_modules": ["lm_head"]}),
        (0, {"target_modules": ["embed_tokens"]}),
        (0, {"target_modules": ["v_proj"], "layer_replication": [[0, 2], [1, 2]]}),
        (2, {"target_modules": ["v_proj"]}),
        (2, {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_lora_on_tied_or_resized_weights_equals_peft(added_rows, options, tmp_path):
    tokenizer, base, adapter = tiny.train_chat_tokenizer(), tmp_path / "base", tmp_path / "adapter"
    sizes = {"tie_word_embeddings": True, "num_hidden_layers": 2}
    save_random_model(base, hf.AutoModelForCausalLM, "llama", sizes, tokenizer)
    model = hf.AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(len(tokenizer) + added_rows, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **options))
    model.save_pretrained(adapter)
    prediction, _ = predict_with(adapter, prompt="{context} {question}")
    messages = [{"role": "user", "content": f"{tiny.PASSAGE} {tiny.QUESTION}"}]
    prompt_ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    logits = model(torch.tensor([[*prompt_ids, *prediction.target.ids[:-1]]])).logits
    expected_log_probs, expected_ids = logits[0, len(prompt_ids) - 1 :].log_softmax(-1).max(-1)
    assert list(prediction.target.ids) == expected_ids.tolist()
    assert prediction.log_probability == pytest.approx(expected_log_probs.sum().item(), abs=1e-3)


def test_weights_whose_scales_would_be_dropped_are_refused(tmp_path):
    tiny.save_model("llama", tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    weights["model.layers.0.mlp.up_proj.weight_scale"] = torch.ones(1)
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(InvalidInput, match=r"quantized.*up_proj\.weight_scale"):
        predict_with(tmp_path)


def test_unknown_quantization_method_is_refused_by_name(tmp_path):
    tiny.save_model("llama", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "exl9"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InvalidInput, match=r"quantized.*exl9"):
        predict_with(tmp_path)


def test_revision_selects_one_snapshot_of_a_hub_model(tiny_model, tmp_path, monkeypatch):
    repository, commits = tmp_path / "models--owner--model", ["a" * 40, "b" * 40]
    for seed, commit in enumerate(commits):
        shutil.copytree(tiny_model("llama", seed), repository / "snapshots" / commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for seed, commit in enumerate(commits):
        expected, _ = predict_with(tiny_model("llama", seed))
        assert predict_with("owner/model", revision=commit)[0].target == expected.target
    with pytest.raises(AskwhyError, match="revision"):
        predict_with(tiny_model("llama"), revision="main")
