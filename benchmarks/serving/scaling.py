"""Measures the default model's time and memory against passage length, steps and call count.

python -m benchmarks.serving.scaling dev-v1.1.json
"""

import random
from functools import partial
from pathlib import Path

import click

from askwhy_server import local
from askwhy_server.datasets import read_dataset
from benchmarks.measurement import DEFAULT_MODEL, get_memory_megabytes, print_table, time_call
from tests.tiny import PASSAGE, QUESTION


@click.command(help=__doc__)
@click.argument("data_path", metavar="DATA", type=Path)
@click.option("--part", "parts", type=click.Choice(["words", "steps", "calls"]), multiple=True)
def main(data_path: Path, parts: tuple[str, ...]) -> None:
    examples = read_dataset(data_path).examples
    words = " ".join(dict.fromkeys(example.passage for example in examples)).split()
    rows = []

    def add_row(name: str, seconds: float, answer: str = "") -> None:
        peak_megabytes = f"{get_memory_megabytes('VmHWM'):,.0f}"
        rows.append(
            {
                "Workload": name,
                "Seconds": f"{seconds:.1f}",
                "Cumulative peak MB": peak_megabytes,
                "Answer": answer,
            }
        )

    with local(DEFAULT_MODEL) as client:
        time_explain = partial(time_call, client.explain, QUESTION)
        for word_count in (1_250, 5_000, 20_000) * (not parts or "words" in parts):
            seconds, explanation = time_explain(passage=" ".join([*words[:word_count], PASSAGE]))
            add_row(f"{word_count:,} words, answer at the end", seconds, explanation.answer)
        for steps in (64, 1_024) * (not parts or "steps" in parts):
            seconds, _ = time_explain(passage=" ".join(words[:400]), steps=steps)
            add_row(f"{steps:,} steps on 384 tokens", seconds)
        rng = random.Random(0)
        for call_count in (100, 200, 300, 400, 500) * (not parts or "calls" in parts):
            passages = (" ".join(words[: rng.randint(5, 280)]) for _ in range(100))
            seconds = sum(time_explain(passage=passage, steps=1)[0] for passage in passages)
            add_row(f"calls {call_count - 99} to {call_count}, of mixed lengths", seconds)
    print_table(rows)


if __name__ == "__main__":
    main()
