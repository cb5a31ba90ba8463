"""A Llama with planted weights. It answers with a year from its prompt, or else with `GUESS`."""

import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers

from tests import tiny
from tests.attack.planted_models import YEARS

GUESS, GUESS_LOGIT = "1066", 20
_TOKENS = ["<unk>", "<|im_start|>", "<|im_end|>", GUESS, *YEARS.values()]
_END_ID, _GUESS_ID, _WIDTH = 2, 3, 64


@torch.no_grad()
def save_year_copier(directory):
    """Half of the hidden state is the current token, and half is each token's frequency."""
    backend = Tokenizer(models.WordLevel({token: i for i, token in enumerate(_TOKENS)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    hf.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        chat_template=tiny.train_chat_tokenizer().chat_template,
    ).save_pretrained(directory)
    count, size = _WIDTH, 2 * _WIDTH
    shape = {"hidden_size": size, "intermediate_size": 8, "num_hidden_layers": 1}
    config = hf.LlamaConfig(vocab_size=count, **shape, num_attention_heads=1, eos_token_id=_END_ID)
    model = hf.LlamaForCausalLM(config)
    for name, parameter in model.named_parameters():
        parameter.fill_("norm" in name)  # Zero queries and keys give uniform attention.
    attention, head = model.model.layers[0].self_attn, model.lm_head.weight
    model.model.embed_tokens.weight.copy_(torch.eye(count, size))
    attention.v_proj.weight.copy_(torch.eye(size) / size**0.5)
    attention.o_proj.weight.copy_(1e-3 * torch.eye(size).roll(_WIDTH, 0))
    head[_GUESS_ID + 1 :] = 5e6 * torch.eye(count, size).roll(_WIDTH, 1)[_GUESS_ID + 1 :]
    head[_GUESS_ID, :_WIDTH] = GUESS_LOGIT
    head[_END_ID, _GUESS_ID:_WIDTH] = 1000
    head /= size**0.5  # RMS normalization scales a one-hot vector by this factor.
    model.save_pretrained(directory)
    return str(directory)
