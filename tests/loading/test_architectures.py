"""Tiny random models of many architectures answer as stock transformers does."""

import math

import pytest
import torch
import transformers as hf

from askwhy.v1.model_pb2 import GradientsRequest, Query
from askwhy.v1.types_pb2 import Context
from askwhy_server.inference.config import ModelSettings
from askwhy_server.loading.loader import load_model
from tests import tiny

PROMPT = "{context} Question: {question}"
CONTEXT = Context(passage=tiny.PASSAGE)
SAME_LENGTH_QUESTION = "Who the built Kell bridge?"
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = {"num_key_value_heads": 2, "intermediate_size": 64, "head_dim": 8}
SLIDING = GROUPED | {"sliding_window": 12}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
PER_LAYER = SLIDING | {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 512,
}
BART_SIZES = {"decoder_layers": 2, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
BART_SIZES |= {"decoder_attention_heads": 4, "decoder_start_token_id": 0}
T5_SIZES = {"d_kv": 8, "d_ff": 64, "num_decoder_layers": 2, "decoder_start_token_id": 0}
DECODERS = {
    "llama": GROUPED,
    "mistral": SLIDING,
    "mixtral": GROUPED | EXPERTS,
    "qwen2": GROUPED,
    "qwen3": GROUPED,
    "gemma": GROUPED,
    "gemma2": SLIDING | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 8},
    "gemma3_text": SLIDING,
    "gemma3n_text": PER_LAYER | {"activation_sparsity_pattern": [0.0] * 4, "laurel_rank": 4},
    "gemma4_text": PER_LAYER | {"global_head_dim": 16},
    "gpt_oss": SLIDING | EXPERTS,
    "phi": {"intermediate_size": 64},
    "phi3": GROUPED,
    "olmo2": GROUPED,
    "granite": GROUPED | {"logits_scaling": 2.0},
    "cohere": GROUPED | {"logit_scale": 1.0},
    "stablelm": {"num_key_value_heads": 2, "intermediate_size": 64},
    "starcoder2": SLIDING,
    "gpt2": {},
    "gptj": {"rotary_dim": 4},
    "gpt_neox": {"intermediate_size": 64},
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 32},
    "bloom": {},
    "falcon": {},
}
ENCODER_DECODERS = {"t5": T5_SIZES, "bart": BART_SIZES, "pegasus": BART_SIZES}
ENCODER_DECODERS["switch_transformers"] = T5_SIZES | {"num_layers": 2, "num_experts": 2}
ENCODERS = {
    "bert": {"intermediate_size": 64},
    "electra": {"intermediate_size": 64, "embedding_size": 16},
    "albert": {"intermediate_size": 64, "embedding_size": 16},
    "deberta-v2": {"intermediate_size": 64, "type_vocab_size": 2},
    "mobilebert": {
        "intermediate_size": 64,
        "embedding_size": 16,
        "intra_bottleneck_size": 16,
        "normalization_type": "layer_norm",
    },
    "modernbert": {"intermediate_size": 64, "cls_token_id": 2, "sep_token_id": 3},
    "xlnet": {"d_inner": 64, "d_head": 8},
}


def save_random_model(directory, model_class, model_type, options, tokenizer):
    token_ids = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    scales = {"initializer_range": 0.3, "init_std": 0.3}
    sizes = SIZES | {"vocab_size": len(tokenizer)}
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(model_type, **sizes | token_ids | scales | options)
    model = model_class.from_config(config).eval()
    for name, weight in model.named_parameters():
        if name.endswith("correct_output_scale"):  # Its initial zeros hide the per-layer input.
            weight.data.fill_(1)
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return model


def check_baseline_hides_the_question(runner, prediction):
    log_probs = []
    for question in (tiny.QUESTION, SAME_LENGTH_QUESTION):
        request = GradientsRequest(
            context=CONTEXT, question=question, target=prediction.target, positions=[0, 1]
        )
        log_probs.append(runner.run_sync(runner.preprocess_gradients(request)).log_probabilities)
    assert log_probs[0][0] == pytest.approx(log_probs[1][0], abs=1e-4)
    assert log_probs[0][1] == pytest.approx(math.log(prediction.probability), abs=1e-3)
    assert log_probs[0][1] != log_probs[1][1]


@pytest.mark.parametrize("model_type", DECODERS | ENCODER_DECODERS)
def test_generated_answer_and_probability_equal_those_of_generate(model_type, tmp_path):
    tokenizer, is_decoder = tiny.train_chat_tokenizer(), model_type in DECODERS
    model_class = hf.AutoModelForCausalLM if is_decoder else hf.AutoModelForSeq2SeqLM
    options = (DECODERS | ENCODER_DECODERS)[model_type] | {"forced_eos_token_id": None}
    model = save_random_model(tmp_path, model_class, model_type, options, tokenizer)
    messages = [
        {"role": "user", "content": PROMPT.format(context=tiny.PASSAGE, question=tiny.QUESTION)}
    ]
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    ids = torch.tensor(
        [hf.AutoTokenizer.from_pretrained(tmp_path)(text, add_special_tokens=False).input_ids]
    )
    outputs = {"output_logits": True, "return_dict_in_generate": True}
    generated = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=4, **outputs
    )
    expected_log_probs, expected_ids = torch.cat(generated.logits).log_softmax(-1).max(-1)

    runner = load_model(
        str(tmp_path), ModelSettings(device="cpu", prompt=PROMPT, max_answer_tokens=4)
    )
    queries = [
        Query(question=tiny.QUESTION),
        Query(question="Who?"),
        Query(question=tiny.QUESTION, reference=True),
    ]
    prediction, _, reference = runner.predict_sync(CONTEXT, queries)
    for actual in (prediction, reference):
        assert list(actual.target.ids) == expected_ids.tolist()
        assert actual.log_probability == pytest.approx(expected_log_probs.sum().item(), abs=1e-3)
    check_baseline_hides_the_question(runner, prediction)
    assert runner.capabilities.source_gradients == (
        model_type not in {"bloom", "switch_transformers"}
    )


def test_beam_search_without_a_line_break_token_equals_generate(tmp_path, tiny_model):
    tokenizer = hf.AutoTokenizer.from_pretrained(tiny_model("distilbert"))
    model = save_random_model(tmp_path, hf.AutoModelForCausalLM, "llama", GROUPED, tokenizer)
    model.generation_config.update(num_beams=2, return_dict_in_generate=True)
    model.generation_config.save_pretrained(tmp_path)
    ids = tokenizer(f"{tiny.PASSAGE} {tiny.QUESTION}", return_tensors="pt").input_ids
    output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=4)
    settings = ModelSettings(device="cpu", prompt="{context} {question}", max_answer_tokens=4)
    runner = load_model(str(tmp_path), settings)
    (prediction,) = runner.predict_sync(CONTEXT, [Query(question=tiny.QUESTION)])
    assert list(prediction.target.ids) == output.sequences[0, ids.shape[1] :].tolist()


@pytest.mark.parametrize("model_type", ENCODERS)
def test_extracted_answer_and_probability_equal_those_of_the_stock_model(
    model_type, tmp_path, tiny_model
):
    tokenizer = hf.AutoTokenizer.from_pretrained(tiny_model("bert"))
    if model_type == "modernbert":
        tokenizer = hf.AutoTokenizer.from_pretrained(tiny_model("distilbert"))
    model_class = hf.AutoModelForQuestionAnswering
    model = save_random_model(tmp_path, model_class, model_type, ENCODERS[model_type], tokenizer)
    runner = load_model(str(tmp_path), ModelSettings(device="cpu"))
    prediction, _ = runner.predict_sync(
        CONTEXT, [Query(question=tiny.QUESTION), Query(question="Who?")]
    )

    encoding = tokenizer(tiny.QUESTION, tiny.PASSAGE, return_tensors="pt")
    allowed = [0, *(index for index, part in enumerate(encoding.sequence_ids()) if part == 1)]
    output = model(**encoding)
    starts, ends = (
        logits[0, allowed].softmax(0) for logits in (output.start_logits, output.end_logits)
    )
    joint = torch.outer(starts[1:], ends[1:]).triu()
    expected = max(joint.max(), starts[0] * ends[0] * runner.adapter.may_abstain).item()
    assert prediction.probability == pytest.approx(expected, rel=1e-3)
    if not prediction.no_answer:
        assert list(prediction.target.ids[1:]) == list(divmod(joint.argmax().item(), len(joint)))
    check_baseline_hides_the_question(runner, prediction)
