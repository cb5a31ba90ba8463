"""Prefix KV caching, padding, speculative decoding and grouped-query attention.

Each is compared with one uncached, unbatched forward pass of the stock model.
"""

import numpy as np
import pytest
import torch
import transformers as hf

from askwhy import InvalidInput
from askwhy.requests import make_context
from askwhy.v1.model_pb2 import GradientsRequest, Query
from askwhy_server.inference.config import ModelSettings
from askwhy_server.loading.loader import load_model
from tests import tiny

QUESTIONS = ["Who?", tiny.QUESTION, "What color is the ball on the Kell bridge of Mara Voss?"]
CONTEXT = make_context(passage=tiny.PASSAGE)
ALPHA = 0.6
BASE_CONFIG = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED_QUERY_CONFIG = {"num_key_value_heads": 2, "intermediate_size": 64, "head_dim": 8}


def build_longrope_config(rescale_threshold):
    return GROUPED_QUERY_CONFIG | {
        "original_max_position_embeddings": rescale_threshold,
        "rope_parameters": {
            "rope_type": "longrope",
            "short_factor": [1.0] * 4,
            "long_factor": [4.0] * 4,
        },
    }


def create_model_and_runner(directory, model_type, config_overrides):
    """Save a random causal language model to `directory`, and return it with its runner."""
    tokenizer = tiny.train_chat_tokenizer()
    options = {"vocab_size": len(tokenizer), "initializer_range": 0.3, "init_std": 0.3}
    options |= {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(model_type, **BASE_CONFIG | options | config_overrides)
    model = hf.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return model, load_model(str(directory), ModelSettings(device="cpu", max_answer_tokens=6))


def run_reference_pass(model, adapter, question, answer_ids, alpha):
    """Run `model` at `alpha` with teacher forcing of `answer_ids`.

    Returns the argmax token ids, the answer's log probability, and its gradient by the alphas.
    """
    prompt = adapter.text_prompt.tokenize(tiny.PASSAGE, question)
    alphas = torch.full((len(prompt.question_offsets), 1), alpha, requires_grad=True)

    def interpolate_question(embedding_layer, _, embeddings):
        baseline = embedding_layer.forward(torch.tensor(adapter.baseline_id))
        interpolated, question_slice = embeddings.clone(), prompt.question_slice
        difference = embeddings[0, question_slice] - baseline
        interpolated[0, question_slice] = baseline + alphas * difference
        return interpolated

    with model.get_input_embeddings().register_forward_hook(interpolate_question):
        logits = model(torch.tensor([[*prompt.ids, *answer_ids[:-1]]]), use_cache=False).logits
    log_probs = logits[0, -len(answer_ids) :].log_softmax(-1)
    answer_log_prob = log_probs[range(len(answer_ids)), answer_ids].sum()
    (gradients,) = torch.autograd.grad(answer_log_prob, alphas)
    return log_probs.argmax(-1).tolist(), answer_log_prob.item(), gradients[:, 0]


@pytest.mark.parametrize(
    ("model_type", "config_overrides"),
    [
        ("qwen3", GROUPED_QUERY_CONFIG),
        ("gemma3_text", GROUPED_QUERY_CONFIG | {"sliding_window": 24}),
        ("gpt_neox", {"intermediate_size": 64}),
        ("gpt_neo", {"attention_types": [[["global", "local"], 1]], "window_size": 24}),
        ("mpt", {}),
        ("falcon", {"alibi": True}),
        ("bloom", {}),
        ("opt", {"ffn_dim": 64, "word_embed_proj_dim": 32}),
        ("bart", {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 64}),
        ("phi3", build_longrope_config(20)),  # The threshold is within the passage.
        ("phi3", build_longrope_config(37)),  # The threshold is within the questions.
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mixed_length_batch_matches_uncached_answers_and_gradients(
    tmp_path, model_type, config_overrides
):
    model, runner = create_model_and_runner(tmp_path, model_type, config_overrides)
    predictions = runner.predict_sync(CONTEXT, [Query(question=text) for text in QUESTIONS])
    requests = [
        runner.preprocess_gradients(
            GradientsRequest(
                context=CONTEXT, question=question, target=prediction.target, positions=[ALPHA]
            )
        )
        for question, prediction in zip(QUESTIONS, predictions, strict=True)
    ]
    outputs = runner.execute_sync([request.rows[0] for request in requests])
    for index, (question, prediction) in enumerate(zip(QUESTIONS, predictions, strict=True)):
        answer_ids = list(prediction.target.ids)
        arguments = model, runner.adapter, question, answer_ids
        expected_ids, expected_log_prob, _ = run_reference_pass(*arguments, alpha=1.0)
        assert answer_ids == expected_ids
        assert np.log(prediction.probability) == pytest.approx(expected_log_prob, abs=1e-3)
        *_, expected_gradients = run_reference_pass(*arguments, alpha=ALPHA)
        tolerance = 1e-3 * expected_gradients.abs().sum().item()
        gradients = list(requests[index].postprocess([outputs[index]]).slopes)
        assert gradients == pytest.approx(expected_gradients.tolist(), abs=tolerance)


def test_answer_that_crosses_the_rope_rescale_threshold_is_rejected(tmp_path):
    _, runner = create_model_and_runner(tmp_path, "phi3", build_longrope_config(1000))
    template_token_count = len(runner.adapter.text_prompt.tokenize("", "Who?").ids)
    passage, queries = "x" * (998 - template_token_count), [Query(question="Who?")]
    with pytest.raises(InvalidInput, match=r"after 1,000 tokens.*shorten the context by 4 tokens"):
        runner.predict_sync(make_context(passage=passage), queries)
    assert runner.predict_sync(make_context(passage=passage[4:]), queries)


@pytest.mark.parametrize(
    ("model_type", "config_overrides", "class_name"),
    [
        ("openai-gpt", {}, "OpenAIGPTLMHeadModel"),
        ("rwkv", {}, "RwkvForCausalLM"),
        ("roberta", {"is_decoder": True, "intermediate_size": 64}, "RobertaForCausalLM"),
    ],
)
def test_model_without_prefix_cache_support_is_rejected(
    tmp_path, model_type, config_overrides, class_name
):
    with pytest.raises(InvalidInput, match=f"is a {class_name}, .*package.module:factory"):
        create_model_and_runner(tmp_path, model_type, config_overrides)
