"""Measures how much of the cost of the published AddSent sentences fine-tuning recovers.

python examples/fine_tune.py train-v1.1.json --out tuning --attack addsent
python -m benchmarks.attacks.defense sample1k-HCVerifyAll.json tuning/model

AddSent is built on SQuAD's development articles, which the training file does not have.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import click

from askwhy_server import local
from askwhy_server.audit.evaluation import evaluate_examples
from askwhy_server.datasets import Example, read_dataset
from benchmarks.measurement import DEFAULT_MODEL, print_table


def build_conditions(
    examples: Sequence[Example], originals: Sequence[Example]
) -> dict[str, list[Example]]:
    """Return the examples of each condition. A question scores its worst variant."""
    passages = {example.id: (example.passage or "").strip() for example in originals}
    appended = [example for example in examples if example.variant_of in passages]
    prepended = []
    for example in appended:
        passage = passages[example.variant_of or ""]
        sentence = (example.passage or "").replace(passage, "").strip()
        prepended.append(replace(example, passage=f"{sentence} {passage}"))
    return {
        "Clean": list(originals),
        "Appended": [*originals, *appended],
        "Prepended": [*originals, *prepended],
    }


@click.command(help=__doc__)
@click.argument("addsent", type=Path)
@click.argument("tuned_model")
@click.option("--model", default=DEFAULT_MODEL, help="The model before fine-tuning.")
@click.option("--limit", type=int, help="The number of original questions. Default: all.")
def main(addsent: Path, tuned_model: str, model: str, limit: int | None) -> None:
    dataset = read_dataset(addsent)
    originals = [example for example in dataset.examples if example.variant_of is None]
    originals = replace(dataset, examples=originals).sample(limit, seed=0)
    conditions, scores = build_conditions(dataset.examples, originals), []
    for name in (model, tuned_model):
        with local(name) as client:
            scores.append(
                {
                    condition: evaluate_examples(client, dataset, examples, lambda: None).score
                    for condition, examples in conditions.items()
                }
            )
    before, after = scores
    rows = []
    for condition in conditions:
        cost, gain = before["Clean"] - before[condition], after[condition] - before[condition]
        rows.append(
            {
                f"F1 on {len(originals)} questions": condition,
                "Before": f"{before[condition]:.1f}",
                "After": f"{after[condition]:.1f}",
                "Cost recovered": f"{gain / cost:.0%}" if cost > 0 else "-",
            }
        )
    print_table(rows)


if __name__ == "__main__":
    main()
