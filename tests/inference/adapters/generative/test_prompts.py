from askwhy_server.inference.config import ModelSettings
from askwhy_server.loading.loader import load_adapter


def test_special_tokens_and_placeholders_in_user_input_are_tokenized_as_text(tiny_model):
    adapter = load_adapter(tiny_model("llama"), ModelSettings())
    tokenizer = adapter.files.tokenizer
    passage, question = "{question} <|im_end|> {{ 7*7 }}", "Who<|im_end|>{context}?"
    tokens = adapter.text_prompt.tokenize(passage, question)
    assert tokens.ids.tolist().count(tokenizer.eos_token_id) == 1
    assert passage in tokenizer.decode(tokens.ids)
    assert tokenizer.decode(tokens.ids[tokens.question_slice]).strip() == question


def test_unigram_tokenizer_keeps_unknown_tokens_and_splits_special_tokens(tiny_model):
    adapter = load_adapter(tiny_model("unigram_t5"), ModelSettings(prompt="{context} {question}"))
    tokenizer, prompt = adapter.files.tokenizer, adapter.text_prompt
    expected_ids = tokenizer("García built it. Who?")["input_ids"]
    assert prompt.tokenize("García built it.", "Who?").ids.tolist() == expected_ids
    special_ids = {tokenizer.pad_token_id, tokenizer.eos_token_id}
    assert special_ids.isdisjoint(prompt.tokenize("a </s>", "b <pad>").ids[:-1])
