"""Compares the growth of source attribution's time and memory with that of one stock pass.

Each measurement has a new process. Memory is the peak's increase over the warm process.

python -m benchmarks.sources.scaling hotpot_dev_distractor_v1.json
"""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import accumulate, takewhile
from pathlib import Path

import click
import torch
import transformers as hf

from askwhy_server import local
from askwhy_server.datasets import read_dataset
from benchmarks.measurement import get_memory_megabytes, print_table, time_call

TOKEN_COUNTS = 700, 7_000


def measure_call(function: Callable[[list[str]], object], texts: list[str]) -> tuple[float, float]:
    function(["A warm-up. It is short."])
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    megabytes = get_memory_megabytes("VmRSS")
    return time_call(function, texts)[0], get_memory_megabytes("VmHWM") - megabytes


def measure_askwhy(model: str, question: str, answer: str, texts: list[str]) -> tuple[float, float]:
    with local(model, device="cpu") as client:
        return measure_call(
            lambda texts: client.explain(
                question, documents=texts, answer=answer, attribute="context"
            ),
            texts,
        )


@torch.inference_mode()
def measure_stock(model: str, question: str, answer: str, texts: list[str]) -> tuple[float, float]:
    tokenizer = hf.AutoTokenizer.from_pretrained(model)
    network = hf.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)

    def run_forward(texts: list[str]) -> None:
        inputs = tokenizer("\n\n".join([*texts, question, answer]), return_tensors="pt")
        network(**inputs, use_cache=True, logits_to_keep=1)

    return measure_call(run_forward, texts)


@click.command(help=__doc__)
@click.argument("data_path", metavar="DATA", type=Path)
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
def main(data_path: Path, model: str) -> None:
    examples, tokenizer = (
        read_dataset(data_path).sample(12, 0),
        hf.AutoTokenizer.from_pretrained(model),
    )
    texts = [item.text for e in examples for item in e.load_context().documents.items]
    totals = list(accumulate(len(tokenizer.tokenize(text)) for text in texts))
    question, answer, rows = examples[0].question, examples[0].answers[0], []
    for name, measure in (("askwhy", measure_askwhy), ("One stock pass", measure_stock)):
        row, results = {"": name}, []
        for token_count in TOKEN_COUNTS:
            count = len(list(takewhile(token_count.__ge__, totals)))
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
                results.append(
                    executor.submit(measure, model, question, answer, texts[:count]).result()
                )
            row[f"{totals[count - 1]:,} tokens"] = "{:.1f} s, {:,.0f} MB".format(*results[-1])
        growth = (large / small for small, large in zip(*results, strict=True))
        rows.append(row | {"Growth": "{:.1f}x time, {:.1f}x memory".format(*growth)})
    print_table(rows)


if __name__ == "__main__":
    main()
