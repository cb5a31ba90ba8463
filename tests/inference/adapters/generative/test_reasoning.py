"""Which generated tokens are the answer, after reasoning or a forced first token."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as hf

from askwhy_server import local
from askwhy_server.inference.adapters.generative.decoding import Generation
from askwhy_server.inference.config import ModelSettings
from askwhy_server.loading.loader import load_model
from tests import tiny
from tests.loading.test_architectures import BART_SIZES, save_random_model


@pytest.fixture(scope="module")
def rules(tmp_path_factory):
    directory = tmp_path_factory.mktemp("reasoning")
    tiny.save_model("llama", directory)
    template = directory / "chat_template.jinja"
    template.write_text(template.read_text() + "{# <think></think> #}")
    return load_model(
        str(directory), ModelSettings(device="cpu", max_answer_tokens=4)
    ).adapter.rules


def replay_generation(rules, prompt, output):
    prompt_ids, ids = (rules.files.markup_tokenizer.encode(text).ids for text in (prompt, output))
    generation = Generation(rules, np.array(prompt_ids))
    return generation.append_tokens(torch.tensor(ids), -torch.ones(len(ids))).build_prediction()


@pytest.mark.parametrize(("prompt", "opening"), [("assistant", "<think>"), ("a<think>\n", "")])
def test_answer_and_probability_are_of_what_follows_the_reasoning(rules, prompt, opening):
    output = f"{opening}The weather was mild in 1911.</think> Voss<|im_end|>"
    prediction = replay_generation(rules, prompt, output)
    assert (prediction.answer, prediction.truncated) == ("Voss", False)
    assert prediction.probability == pytest.approx(math.exp(-2))


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("<think>The weather was mild in 1911.</think> Voss", "Voss"),
        ("\n<thought>The weather was mild.</thought> Voss", "Voss"),
        ("◁think▷The weather was mild.◁/think▷ Voss", "Voss"),
        ("<|START_THINKING|>The weather was mild.<|END_THINKING|> Voss", "Voss"),
        ("<t", "<t"),
    ],
)
def test_reasoning_needs_no_tag_in_the_template_or_vocabulary(rules, output, expected):
    rules = replace(rules, reasoning_tags=None)
    prediction = replay_generation(rules, "assistant", f"{output}<|im_end|>")
    assert (prediction.answer, prediction.truncated) == (expected, False)


def test_reasoning_without_an_answer_is_cut_off(rules):
    prediction = replay_generation(rules, "assistant", "<think>The weather was mild")
    assert (prediction.answer, prediction.truncated) == ("", True)


@pytest.mark.parametrize(
    ("markup", "before", "after"), [("", " ", " "), ("", "\n", "\n"), ("<final>", "", "")]
)
def test_given_answer_is_tokenized_as_the_template_writes_it(markup, before, after, tmp_path):
    tokenizer = tiny.train_chat_tokenizer()
    tokenizer.chat_template = (
        "{{ messages[0].content }}<|im_start|>{% for m in messages[1:] %}"
        f"{{{{ {markup + before!r} + m.content + {after!r} }}}}<|im_end|>{{% endfor %}}"
    )
    save_random_model(tmp_path, hf.AutoModelForCausalLM, "llama", {}, tokenizer)
    rules = load_model(str(tmp_path), ModelSettings(device="cpu")).adapter.rules
    expected = tokenizer.encode(markup), tokenizer.encode(f"{before}Voss{after}<|im_end|>")
    assert expected in rules.list_tokenizations("Voss", np.array([0]))


def test_forced_first_token_is_given_when_generating_and_when_scoring(tmp_path):
    tokenizer, options = tiny.train_chat_tokenizer(), BART_SIZES | {"forced_eos_token_id": None}
    model = save_random_model(tmp_path, hf.AutoModelForSeq2SeqLM, "bart", options, tokenizer)
    model.generation_config.forced_bos_token_id = 0
    model.generation_config.save_pretrained(tmp_path)
    with local(
        tmp_path, device="cpu", prompt="{context} {question}", max_answer_tokens=4
    ) as client:
        generated = client.predict(tiny.QUESTION, passage=tiny.PASSAGE)
        scored = client.explain(tiny.QUESTION, passage=tiny.PASSAGE, answer="Mara Voss", steps=1)
    messages = [{"role": "user", "content": f"{tiny.PASSAGE} {tiny.QUESTION}"}]
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    expected_ids = model.generate(**inputs, max_new_tokens=4)[0]
    assert generated.answer == tokenizer.decode(expected_ids, skip_special_tokens=True).strip()
    losses = []
    for answer in ("Mara Voss", " Mara Voss"):
        labels = torch.tensor([[0, *tokenizer.encode(answer), 1]])
        logits = model(**inputs, labels=labels).logits
        losses.append(
            torch.nn.functional.cross_entropy(logits[0, 1:], labels[0, 1:], reduction="sum")
        )
    assert math.log(scored.probability) == pytest.approx(-min(losses).item(), abs=1e-3)
