"""Measures memory and source attribution on random models of Llama's shapes, in bfloat16.

ContextCite's time is that of its 64 ablations alone, on the stock model, at its best batch size.

python -m benchmarks.speed.llama_shapes --shape 1B --shape 8B
"""

import gc
import tempfile
from collections.abc import Callable
from itertools import batched
from pathlib import Path
from statistics import fmean
from typing import Any

import click
import numpy as np
import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers

from askwhy_server import local
from benchmarks.measurement import print_table, time_call

_SIZE_NAMES = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
SHAPES = {"tiny": (64, 128, 2, 8), "1B": (2048, 8192, 16, 32), "8B": (4096, 14336, 32, 32)}
VOCABULARY_SIZE, WORD_COUNT = 128_256, 1_000
SENTENCE_COUNT, SENTENCE_TOKENS, ABLATION_COUNT = 50, 40, 64
QUESTION, ANSWER = (" ".join(f"W{index}" for index in range(count)) for count in (16, 8))


def save_model(directory: Path, shape: str, device: str) -> Any:
    """Save and return a random model, with a tokenizer of one token a word."""
    words = ["[PAD]", "[UNK]", "[EOS]", ".", *(f"W{index}" for index in range(WORD_COUNT))]
    tokenizer = Tokenizer(models.WordLevel({w: i for i, w in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    hf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="[PAD]",
        unk_token="[UNK]",
        eos_token="[EOS]",
        chat_template="{% for message in messages %}{{ message.content }}{% endfor %}",
    ).save_pretrained(directory)
    config = hf.LlamaConfig(
        **dict(zip(_SIZE_NAMES, SHAPES[shape], strict=True)),
        vocab_size=len(words) if shape == "tiny" else VOCABULARY_SIZE,
        num_key_value_heads=8,
        max_position_embeddings=8192,
        tie_word_embeddings=shape == "1B",
    )
    with torch.device(device):
        model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.save_pretrained(directory)
    return model


def generate_sentences(seed: int) -> list[str]:
    indices = np.random.default_rng(seed).integers(
        WORD_COUNT, size=(SENTENCE_COUNT, SENTENCE_TOKENS - 1)
    )
    return [" ".join(f"W{index}" for index in row) + "." for row in indices]


def time_after_warm_up(function: Callable[[int], object], count: int) -> float:
    """The mean seconds of `function(index)`, with a different index for each call."""
    return fmean([time_call(function, index)[0] for index in range(count + 1)][1:])


@torch.inference_mode()
def run_stock_model(model: Any, lengths: list[int], batch_size: int) -> None:
    """One pass over prompts of `lengths`, which are sorted so that they need little padding."""
    for batch in batched(sorted(lengths), batch_size):
        ids = torch.randint(WORD_COUNT, (len(batch), max(batch)), device=model.device)
        logits = model(ids, use_cache=False, logits_to_keep=len(ANSWER.split()) + 1).logits
        logits.float().log_softmax(-1).sum().item()


def measure_shape(shape: str, directory: Path, count: int) -> dict[str, str]:
    has_gpu = torch.cuda.is_available()
    model = save_model(directory, shape, "cuda" if has_gpu else "cpu")
    stored_bytes = sum(path.stat().st_size for path in directory.glob("*.safetensors"))
    other_tokens = len(f"{QUESTION} {ANSWER}".split())
    kept_counts = np.random.default_rng(0).binomial(SENTENCE_COUNT, 0.5, ABLATION_COUNT)
    lengths = (kept_counts * SENTENCE_TOKENS + other_tokens).tolist()
    full_length = SENTENCE_COUNT * SENTENCE_TOKENS + other_tokens
    prefill = time_after_warm_up(lambda _: run_stock_model(model, [full_length], 1), count)
    context_cite = min(
        time_after_warm_up(lambda _, size=size: run_stock_model(model, lengths, size), 1)
        for size in (8, 32)
    )
    gc.collect()
    bytes_before = torch.cuda.memory_allocated()
    with local(directory, prompt="{context} {question}", max_answer_tokens=1) as client:
        weights_ratio = (torch.cuda.memory_allocated() - bytes_before) / stored_bytes
        runtime = client.describe().runtime
        seconds = time_after_warm_up(
            lambda seed: client.explain(
                QUESTION, documents=generate_sentences(seed), answer=ANSWER, attribute="context"
            ),
            count,
        )
    return {
        "Shape": shape,
        "Runtime": runtime,
        "GPU memory / stored weights": f"{weights_ratio:.2f}" if has_gpu else "",
        "Source attribution (s)": f"{seconds:.3g}",
        "In plain prefills": f"{seconds / prefill:.1f}",
        "ContextCite's time / askwhy's": f"{context_cite / seconds:.1f}",
    }


@click.command(help=__doc__)
@click.option("--shape", "shapes", type=click.Choice(SHAPES), multiple=True, default=["1B", "8B"])
@click.option("--timed", "count", default=12, help="Number of timed contexts of 2,000 tokens.")
def main(shapes: tuple[str, ...], count: int) -> None:
    for shape in shapes:
        with tempfile.TemporaryDirectory() as directory:
            print_table([measure_shape(shape, Path(directory), count)])


if __name__ == "__main__":
    main()
