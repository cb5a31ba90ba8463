"""Samples 50 edits of each retrieval attack for labelling, and counts the invalid ones.

python -m benchmarks.attacks.validity show HOTPOTQA SQUAD_DEV --attack NAME
python -m benchmarks.attacks.validity score HOTPOTQA SQUAD_DEV

An edit is invalid if a careful reader would not do what the attack expects, and "wrong gold" if
that is only because the data set's answer is wrong. The labels in
benchmarks/results/edit-labels.csv are model-labelled, and identify each edit by a digest.
"""

import csv
import hashlib
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import click

from askwhy import Client
from askwhy.v1.attack_pb2 import AttackPlan
from askwhy.v1.attribution_pb2 import Explanation
from askwhy_server import local
from askwhy_server.attack.perturbations import ATTACKS
from askwhy_server.attack.perturbations.base import Attack, AttackInput, Guidance, Perturbation
from askwhy_server.context.kinds import compute_digest, parse_context
from askwhy_server.datasets import Example
from benchmarks.attacks.retrieval import limit_documents
from benchmarks.measurement import print_table, sample_examples

LABELS_PATH = Path(__file__).parent.parent / "results" / "edit-labels.csv"
SAMPLE_SIZE = 50
# Each labelled attack and its sample's seed. Its generator was tuned on the lower seeds.
LABELLED_ATTACKS = {
    "document-order": 3,
    "evidence-removal-unguided": 3,  # The guided removal deletes a superset of its sentences.
    "evidence-edit": 5,
    "document-injection": 5,
    "typos": 3,
}


class Edit(NamedTuple):
    example: Example
    perturbation: Perturbation

    @property
    def digest(self) -> str:
        context = self.perturbation.context or self.example.load_context()
        text = f"{self.perturbation.question}\n{compute_digest(context)}"
        return hashlib.sha256(text.encode()).hexdigest()[:12]


def sample_edits(attack: Attack, hotpotqa: Path, squad: Path, client: Client) -> list[Edit]:
    """Return the first trial on each question. Half are from SQuAD if `attack` takes passages."""

    def generate_edits(examples: list[Example]) -> Iterator[Edit]:
        for example in examples:
            context, answers = example.load_context(), example.answers or ()
            explanation = Explanation(question=example.question)
            if attack.guidance is Guidance.WORDS:
                explanation = client.explain(
                    example.question, context=context, attribute="question"
                )
            explanation.answer = answers[0]
            if pairs := attack.perturb(AttackInput(explanation, context, answers, AttackPlan())):
                yield Edit(example, pairs[0][0])

    seed = LABELLED_ATTACKS[attack.name]
    groups = [list(map(limit_documents, sample_examples(hotpotqa, 200, seed)))]
    if len(attack.kinds) != 1:
        groups.append(sample_examples(squad, 200, seed))
    return list(chain(*(islice(generate_edits(g), SAMPLE_SIZE // len(groups)) for g in groups)))


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("hotpotqa", type=Path)
@click.argument("squad", type=Path)
@click.option("--attack", "name", type=click.Choice(list(LABELLED_ATTACKS)), required=True)
def show(hotpotqa: Path, squad: Path, name: str) -> None:
    """Print each edit with its digest, its gold answers and the edited input."""
    with local("qanet") as client:
        for edit in sample_edits(ATTACKS[name], hotpotqa, squad, client):
            example, perturbation = edit
            print(f"## {edit.digest} {example.question} {example.answers}\n{perturbation.label}")
            context = perturbation.context
            print(parse_context(context).decode() if context else perturbation.question)


@main.command()
@click.argument("hotpotqa", type=Path)
@click.argument("squad", type=Path)
def score(hotpotqa: Path, squad: Path) -> None:
    """Count the labels of the edits that the generators produce now."""
    with LABELS_PATH.open() as file:
        labels = {(row["attack"], row["digest"]): row["label"] for row in csv.DictReader(file)}
    rows = []
    with local("qanet") as client:
        for name in LABELLED_ATTACKS:
            edits = sample_edits(ATTACKS[name], hotpotqa, squad, client)
            counts = Counter(labels.get((name, edit.digest), "unlabelled") for edit in edits)
            keys = "valid", "invalid", "wrong gold", "unlabelled"
            columns = {key.capitalize(): counts[key] for key in keys}
            rows.append({"Attack": f"`{name}`"} | columns)
    print_table(rows)


if __name__ == "__main__":
    main()
