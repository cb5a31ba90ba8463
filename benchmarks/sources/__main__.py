"""Compares askwhy's source scores with ContextCite's on HotpotQA: faithfulness, then speed.

It needs an environment with both askwhy and context-cite.

python -m benchmarks.sources hotpot_dev_distractor_v1.json --limit 40 --timed 4
"""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import click
import numpy as np
import torch
import transformers as hf

from askwhy.v1.attribution_pb2 import Explanation
from askwhy_server import local
from askwhy_server.datasets import Example, read_dataset
from benchmarks.measurement import print_table, time_call
from benchmarks.sources.faithfulness import compare_metrics, measure_faithfulness
from benchmarks.sources.records import TaskRecord
from benchmarks.sources.stock import StockTask

RECORDS_DIRECTORY = Path(__file__).parent / "recorded"


def is_supporting_fact(example: Example, explanation: Explanation, scores: np.ndarray) -> bool:
    """Whether the sentence with the highest of `scores` overlaps the gold evidence."""
    source = explanation.sources[int(scores.argmax())]
    return any(
        fact.document_index == source.document_index
        and fact.start < source.end
        and source.start < fact.end
        for fact in example.evidence
    )


def measure_speed(model: str, examples: Sequence[Example], tasks: Sequence[StockTask]) -> None:
    """Time each method in turn. Each pass has a new server, so that no context is cached."""

    def time_explanations(answers: Sequence[str | None]) -> tuple[float, list[str]]:
        with local(model) as client:
            client.explain("Who?", documents=["A warm-up. It is short."])
            results = [
                time_call(
                    client.explain,
                    example.question,
                    context=example.load_context(),
                    answer=answer,
                    attribute="context",
                )
                for example, answer in zip(examples, answers, strict=True)
            ]
        return fmean(seconds for seconds, _ in results), [result.answer for _, result in results]

    with_generation, answers = time_explanations([None] * len(examples))
    askwhy_seconds, _ = time_explanations(answers)
    generation = fmean(time_call(task.generate_answer)[0] for task in tasks)
    rows = [("askwhy", askwhy_seconds, with_generation)]
    for name, method in (
        ("Leave-one-out with a prefix cache", StockTask.run_leave_one_out),
        ("ContextCite", StockTask.run_context_cite),
    ):
        seconds = fmean(time_call(method, task)[0] for task in tasks)
        rows.append((name, seconds, seconds + generation))
    print_table(
        [
            {
                "": name,
                "Given the answer (s)": f"{given:.1f} ({given / askwhy_seconds:.1f}x)",
                "With generation (s)": f"{total:.1f} ({total / with_generation:.1f}x)",
            }
            for name, given, total in rows
        ]
    )


@click.command(help=__doc__)
@click.argument("data_path", metavar="DATA", type=Path)
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--limit", default=40, help="Number of questions with ten documents.")
@click.option("--skip", default=23, help="Number of such questions to skip. Tuning used those.")
@click.option("--timed", default=0, help="Number of those questions that are timed.")
@click.option("--records", type=Path, default=RECORDS_DIRECTORY, show_default=True)
def main(data_path: Path, model: str, limit: int, skip: int, timed: int, records: Path) -> None:
    examples = [e for e in read_dataset(data_path).examples if len(e.documents or ()) == 10]
    examples, tokenizer = examples[skip : skip + limit], hf.AutoTokenizer.from_pretrained(model)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    stock_model = hf.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).to(device)
    tasks, actual, peer, gold_hits = [], [], [], []
    with local(model) as client:
        for example in examples:
            context = example.load_context()
            explanation = client.explain(example.question, context=context, attribute="context")
            tasks.append(task := StockTask(stock_model, tokenizer, example.question, context))
            task.set_answer(explanation.answer, explanation.truncated)
            record = TaskRecord(records / Path(model).name, task)
            scores = np.array([source.score for source in explanation.sources])
            both = scores, record.get_context_cite_scores()
            actual.append(measure_faithfulness(record, both[0]))
            peer.append(measure_faithfulness(record, both[1]))
            gold_hits.append([is_supporting_fact(example, explanation, s) for s in both])
            click.echo(f"{len(tasks)} of {len(examples)}: {actual[-1]}, {peer[-1]}", err=True)
    ours, theirs = (f"{rate:.0%}" for rate in np.mean(gold_hits, 0))
    gold_row = {"": "Top sentence is a supporting fact", "askwhy": ours, "ContextCite": theirs}
    print_table([*compare_metrics(actual, peer, "ContextCite"), gold_row])
    if timed:
        measure_speed(model, examples[:timed], tasks[:timed])


if __name__ == "__main__":
    main()
