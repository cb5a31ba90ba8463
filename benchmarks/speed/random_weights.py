"""A model of DistilBERT's shape with random weights, for machines without access to the hub.

Random weights give a smooth integrand, which needs no adaptive refinement. So the benchmark replays
the token counts and round sizes in recorded.json. To record that file from the real model:

python -m benchmarks.speed.random_weights dev-v1.1.json
"""

import json
from pathlib import Path

import click
import numpy as np
import transformers as hf

from askwhy_server import local
from askwhy_server.datasets import Example, read_dataset
from benchmarks.measurement import DEFAULT_MODEL
from benchmarks.speed.calibrate import replay_quadrature
from benchmarks.speed.captum_rules import find_cheapest_rule
from benchmarks.speed.explainers import RoundSizes
from benchmarks.speed.reference import load_reference
from benchmarks.speed.stock import IntegrationRule

WORKLOAD_PATH = Path(__file__).with_name("recorded.json")


def save_model(directory: Path) -> None:
    """Save the model to `directory`, with a tokenizer whose only words are "a" and "b"."""
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    hf.DistilBertTokenizer(vocab=vocabulary).save_pretrained(directory)
    config = hf.DistilBertConfig(vocab_size=28_996)
    hf.DistilBertForQuestionAnswering(config).save_pretrained(directory)


def load_workload(limit: int) -> tuple[list[Example], RoundSizes, IntegrationRule]:
    """Return `limit` synthetic examples, their round sizes, and Captum's rule at equal error."""
    workload = json.loads(WORKLOAD_PATH.read_text())
    records = {str(index): record for index, record in enumerate(workload["questions"][:limit])}
    examples = [
        Example(key, "a " * record["question_tokens"], passage="b " * record["passage_tokens"])
        for key, record in records.items()
    ]
    return examples, records, IntegrationRule(**workload["captum_at_equal_error"])


@click.command(help=__doc__)
@click.argument("data_path", metavar="DATA", type=Path)
def main(data_path: Path) -> None:
    tokenizer = hf.AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    records, references, errors = [], [], []
    with local(DEFAULT_MODEL, precision="float32") as client:
        for example in read_dataset(data_path).sample(60, 0):
            references.append(reference := load_reference(client, DEFAULT_MODEL, example))
            integral, narrow_round_sizes = replay_quadrature(reference, 0.02, round_width=2)
            errors.append(reference.compute_error(integral.scores[0]))
            records.append(
                {
                    "question_tokens": len(tokenizer.tokenize(example.question)),
                    "passage_tokens": min(320, len(tokenizer.tokenize(example.passage))),
                    "narrow": narrow_round_sizes,
                    "wide": replay_quadrature(reference, 0.02, round_width=16)[1],
                }
            )
    rule_json = json.dumps(vars(find_cheapest_rule(references, np.percentile(errors, 95))))
    records_json = ",\n".join(map(json.dumps, records))
    WORKLOAD_PATH.write_text(
        f'{{"captum_at_equal_error": {rule_json}, "questions": [\n{records_json}\n]}}\n'
    )


if __name__ == "__main__":
    main()
