"""Measures each monitoring signal's AUROC for the questions that lack their evidence.

python -m benchmarks.monitoring dev-v1.1.json --limit 170
"""

from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path

import click
import numpy as np

from askwhy.v1.attribution_pb2 import Explanation
from askwhy_server.attack.vocabulary import split_words
from askwhy_server.attribution.support import compute_support
from askwhy_server.datasets.metrics.free_text.terms import extract_terms
from benchmarks.discrimination import FloatArray, bootstrap_statistic, compute_auc, compute_auc_gain
from benchmarks.measurement import print_table
from benchmarks.monitoring.records import explain_queries
from benchmarks.monitoring.traffic import NEAR_MISS, OFF_TOPIC, SUPPORTED, Query, generate_queries


def compute_source_concentration(explanation: Explanation) -> float:
    """Return the top source's share of all positive source scores, or 0 if none is positive."""
    scores = [source.score for source in explanation.sources if source.score > 0]
    return max(scores) / sum(scores) if scores else 0.0


def compute_best_overlap(explanation: Explanation) -> float:
    """Return the largest fraction of the question's terms in one sentence. It needs no model."""
    texts = explanation.question, *(source.text for source in explanation.sources)
    keys, *sentences = ({term.key for term in extract_terms(text)} for text in texts)
    return max(len(keys & sentence) for sentence in sentences) / max(1, len(keys))


# A higher value of each signal suggests support.
SIGNALS: dict[str, Callable[[Explanation], float]] = {
    "answer probability": lambda explanation: explanation.probability,
    "source relevance": lambda explanation: compute_support(explanation).source_relevance or 0,
    "best overlap of any sentence": compute_best_overlap,
    "context_log_ratio": lambda explanation: explanation.context_log_ratio,
    "context_log_ratio per word": lambda explanation: (
        explanation.context_log_ratio / max(1, len(split_words(explanation.answer)))
    ),
    "source concentration": compute_source_concentration,
    "top source score": lambda explanation: max(source.score for source in explanation.sources),
}


def format_signal(values: FloatArray, probabilities: FloatArray, conditions: np.ndarray) -> dict:
    labels = (conditions == SUPPORTED).astype(float)
    auc = bootstrap_statistic(lambda rows: compute_auc(values[rows], labels[rows]), len(labels))
    row = {"AUROC": "{:.2f} ({:.2f} to {:.2f})".format(*auc)}
    for condition in (OFF_TOPIC, NEAR_MISS):
        mask = np.isin(conditions, [SUPPORTED, condition])
        row[condition.capitalize()] = f"{compute_auc(values[mask], labels[mask]):.2f}"
    if not np.array_equal(values, probabilities):
        gain = compute_auc_gain(values, probabilities, labels)
        row["Gain over the probability"] = "{:+.2f} ({:+.2f} to {:+.2f})".format(*gain)
    return row


def print_split(name: str, pairs: Sequence[tuple[Query, Explanation]]) -> None:
    conditions = np.array([query.condition for query, _ in pairs])
    columns = {
        signal: np.array([compute_signal(explanation) for _, explanation in pairs])
        for signal, compute_signal in SIGNALS.items()
    }
    probabilities = columns["answer probability"]
    print(f"{name}: {len(pairs)} questions\n")
    print_table(
        [
            {"Signal": signal} | format_signal(values, probabilities, conditions)
            for signal, values in columns.items()
        ]
    )
    is_flagged = np.array(
        [not compute_support(explanation).is_supported for _, explanation in pairs]
    )
    for condition in (SUPPORTED, NEAR_MISS, OFF_TOPIC):
        flags = is_flagged[conditions == condition]
        print(f"{condition}: {flags.sum()} of {len(flags)} count as unsupported")
    has_evidence = conditions == SUPPORTED
    candidates = {"source relevance": np.arange(21) / 20, "context_log_ratio": np.arange(33)}
    for signal, thresholds in candidates.items():
        flags = columns[signal][:, None] < thresholds  # [question, threshold]
        youden_index = flags[~has_evidence].mean(0) - flags[has_evidence].mean(0)
        print(f"{signal}: Youden's index is highest at {thresholds[youden_index.argmax()]:g}")
    print()


@click.command(help=__doc__)
@click.argument("squad", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True)
@click.option("--limit", type=click.IntRange(40), default=170, show_default=True)
@click.option("--work", type=click.Path(path_type=Path), default=".cache/monitoring")
@click.option("--selection-only", is_flag=True, help="Keep the held-out results unseen.")
def main(squad: Path, model: str, limit: int, work: Path, selection_only: bool) -> None:
    queries = list(islice(generate_queries(squad, seed=0), limit))
    pairs = list(zip(queries, explain_queries(queries, model, work), strict=True))
    print_split("Selection", [pair for pair in pairs if pair[0].is_selection])
    if not selection_only:
        print_split("Held out", [pair for pair in pairs if not pair[0].is_selection])


if __name__ == "__main__":
    main()
