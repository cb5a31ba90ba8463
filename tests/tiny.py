"""Tiny Hugging Face models with random weights, one for each model family."""

import io
import string

import torch
import transformers as hf
from PIL import Image, ImageDraw
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

PASSAGE = "Mara Voss built the Kell bridge in 1911. It spans the Orn river."
QUESTION = "Who built the Kell bridge?"
_CORPUS = [
    PASSAGE,
    QUESTION,
    "The weather was mild. What does a ticket cost? What color is the ball? red blue yes no",
    "Answer in a few words, from the text above. Question: user assistant",
]
_BASE_CONFIG = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 64,
    "initializer_range": 0.3,
}
_CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def draw_image(color="red", format="PNG"):
    """Return a 64 x 48 image file of a circle of `color` on a white background."""
    image, buffer = Image.new("RGB", (64, 48), "white"), io.BytesIO()
    ImageDraw.Draw(image).ellipse((8, 4, 44, 40), color)
    image.save(buffer, format)
    return buffer.getvalue()


def _build_wordpiece_tokenizer():
    words = sorted({word.strip(".,?:") for text in _CORPUS for word in text.lower().split()})
    characters = string.ascii_lowercase + string.digits + string.punctuation
    special_tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    suffixes = [f"##{character}" for character in characters]
    tokens = dict.fromkeys([*special_tokens, *characters, *suffixes, *words])
    return hf.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)})


def _train_bpe_tokenizer(special_tokens, post_processor=None, **tokenizer_options):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        special_tokens=special_tokens, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(_CORPUS, trainer)
    if post_processor:
        tokenizer.post_processor = post_processor
    return hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **tokenizer_options)


def _train_roberta_tokenizer():
    post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0), add_prefix_space=False)
    options = {"cls_token": "<s>", "sep_token": "</s>", "eos_token": "</s>", "pad_token": "<pad>"}
    return _train_bpe_tokenizer(["<s>", "<pad>", "</s>"], post_processor, **options)


def train_chat_tokenizer():
    """Return a tokenizer with a chat template, whose EOS token (id 1) is also its padding token."""
    options = {"eos_token": "<|im_end|>", "pad_token": "<|im_end|>"}
    special_tokens = ["<|im_start|>", "<|im_end|>"]
    return _train_bpe_tokenizer(special_tokens, chat_template=_CHAT_TEMPLATE, **options)


def _build_bert(model_class, **config_overrides):
    tokenizer = _build_wordpiece_tokenizer()
    config = model_class.config_class(vocab_size=len(tokenizer), **_BASE_CONFIG | config_overrides)
    return model_class(config), tokenizer


def _build_distilbert():
    tokenizer = _build_wordpiece_tokenizer()
    options = {"dim": 32, "n_layers": 2, "n_heads": 2, "hidden_dim": 64, "initializer_range": 0.3}
    config = hf.DistilBertConfig(vocab_size=len(tokenizer), **options)
    return hf.DistilBertForQuestionAnswering(config), tokenizer


def _build_roberta(model_class, **config_overrides):
    tokenizer = _train_roberta_tokenizer()
    options = {"type_vocab_size": 1, "max_position_embeddings": 514} | config_overrides
    config = model_class.config_class(vocab_size=len(tokenizer), **_BASE_CONFIG | options)
    return model_class(config), tokenizer


def _build_bart():
    tokenizer = _train_roberta_tokenizer()
    options = {
        f"{stack}_{name}": value
        for stack in ("encoder", "decoder")
        for name, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 64}.items()
    }
    config = hf.BartConfig(vocab_size=len(tokenizer), d_model=32, init_std=0.3, **options)
    return hf.BartForQuestionAnswering(config), tokenizer


def _build_llama(model_class, **config_overrides):
    tokenizer = train_chat_tokenizer()
    config = model_class.config_class(
        vocab_size=len(tokenizer),
        num_key_value_heads=1,
        max_position_embeddings=512,
        bos_token_id=0,
        eos_token_id=1,
        **_BASE_CONFIG | config_overrides,
    )
    return model_class(config), tokenizer


def _build_gpt2():
    tokenizer = _train_bpe_tokenizer(["<|end|>"], eos_token="<|end|>")
    options = {"n_embd": 32, "n_layer": 2, "n_head": 2, "initializer_range": 0.3}
    config = hf.GPT2Config(vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=0, **options)
    return hf.GPT2LMHeadModel(config), tokenizer


def _build_t5():
    post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    tokenizer_options = {"pad_token": "<pad>", "eos_token": "</s>", "model_max_length": 512}
    tokenizer = _train_bpe_tokenizer(["<pad>", "</s>"], post_processor, **tokenizer_options)
    options = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2}
    config = hf.T5Config(vocab_size=len(tokenizer), decoder_start_token_id=0, **options)
    return hf.T5ForConditionalGeneration(config), tokenizer


def _build_unigram_t5():
    characters = string.ascii_letters + string.digits + "▁.,:?/>|"
    vocabulary = [(token, 0.0) for token in ("<pad>", "</s>", "<unk>")]
    vocabulary += [(character, -3.0) for character in characters]
    return _build_t5()[0], hf.T5Tokenizer(vocab=vocabulary, extra_ids=0, model_max_length=512)


def _build_blip():
    tokenizer = _build_wordpiece_tokenizer()
    token_ids = {"bos_token_id": 4, "sep_token_id": 3, "eos_token_id": 3}
    text_options = {"vocab_size": len(tokenizer), "encoder_hidden_size": 32}
    config = hf.BlipConfig(
        text_config=_BASE_CONFIG | token_ids | text_options,
        vision_config=_BASE_CONFIG | {"image_size": 32, "patch_size": 8},
        initializer_range=0.3,
    )
    processor = hf.BlipImageProcessorPil(size={"height": 32, "width": 32})
    return hf.BlipForQuestionAnswering(config), tokenizer, processor


# Each builder returns the model, its tokenizer and any image processor. The lambdas delay the
# attribute access on `hf`, which imports that architecture's module.
_BUILDERS = {
    "bert": lambda: _build_bert(hf.BertForQuestionAnswering),
    "convbert": lambda: _build_bert(hf.ConvBertForQuestionAnswering, embedding_size=32),
    "headless": lambda: _build_bert(hf.BertModel),
    "distilbert": _build_distilbert,
    "roberta": lambda: _build_roberta(hf.RobertaForQuestionAnswering),
    "xlm_roberta": lambda: _build_roberta(hf.XLMRobertaForQuestionAnswering),
    "longformer": lambda: _build_roberta(hf.LongformerForQuestionAnswering, attention_window=16),
    "bart": _build_bart,
    "llama": lambda: _build_llama(hf.LlamaForCausalLM),
    "mistral": lambda: _build_llama(hf.MistralForCausalLM, sliding_window=24),
    "gpt2": _build_gpt2,
    "t5": _build_t5,
    "unigram_t5": _build_unigram_t5,
    "blip": _build_blip,
}


def save_model(family, directory, seed=0):
    """Save a model of `family`, a key of `_BUILDERS`, and return `directory` as a string."""
    torch.manual_seed(seed)
    for component in _BUILDERS[family]():
        component.save_pretrained(directory)
    return str(directory)
