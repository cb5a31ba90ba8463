"""Measures the agreement of `contains` and F1 with model-labelled verdicts on chat answers.

    python -m benchmarks.metric_agreement SQUAD_DIRECTORY --answers answers.json

The answers quote SQuAD, so `results/answer-labels.csv` holds only their digests. They are
generated again, and one that differs from the labelled answer is left out.
"""

import csv
import hashlib
import json
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click

from askwhy_server import local
from askwhy_server.attack.scoring import CORRECT_THRESHOLD
from askwhy_server.datasets import METRICS, Example, read_dataset
from benchmarks.measurement import print_table

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SYSTEM = "Answer in one sentence, only from the context. If it does not say, answer: I don't know."
LABELS_PATH = Path(__file__).parent / "results/answer-labels.csv"


def generate_answers(examples: Mapping[str, Example]) -> dict[str, str]:
    with local(MODEL, max_answer_tokens=64) as client, ThreadPoolExecutor(16) as pool:

        def predict_answer(example: Example) -> str:
            return client.predict(example.question, passage=example.passage, system=SYSTEM).answer

        return dict(zip(examples, pool.map(predict_answer, examples.values()), strict=True))


@click.command(help=__doc__)
@click.argument("squad_directory", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--answers",
    "answers_path",
    type=click.Path(path_type=Path),
    required=True,
    help="A JSON file that caches the generated answers.",
)
def main(squad_directory: Path, answers_path: Path) -> None:
    rows = list(csv.DictReader(LABELS_PATH.read_text().splitlines()))
    labels = {f"{row['file']}/{row['id']}": row for row in rows}
    examples = {
        key: example
        for filename in {row["file"] for row in rows}
        for example in read_dataset(squad_directory / filename).examples
        if (key := f"{filename}/{example.id}") in labels
    }
    if not answers_path.exists():
        answers_path.write_text(json.dumps(generate_answers(examples)))
    answers = {
        key: answer
        for key, answer in json.loads(answers_path.read_text()).items()
        if hashlib.sha256(answer.encode()).hexdigest().startswith(labels[key]["answer_digest"])
    }
    if not answers:
        raise click.ClickException(f"no answer in {answers_path} equals a labelled answer")
    results = []
    for name in ("contains", "f1"):
        counts = Counter[tuple[str, bool]]()
        for key, answer in answers.items():
            example = examples[key]
            metric = METRICS[name].bind_question(example.question, example.load_context())
            score = metric.score(answer, example.answers or ())
            counts[labels[key]["label"], score >= CORRECT_THRESHOLD] += 1
        agreement = (counts["right", True] + counts["wrong", False]) / len(answers)
        results.append(
            {
                "Metric": name,
                "Answers": f"{len(answers)} of {len(labels)}",
                "Agreement": f"{agreement:.1%}",
                "Right, scored wrong": counts["right", False],
                "Wrong, scored right": counts["wrong", True],
            }
        )
    print_table(results)


if __name__ == "__main__":
    main()
