"""Measures the error and latency of Neural Programmer's explanations against a Riemann sum.

python -m benchmarks.reference_models.neural_programmer DATA [--limit 100] [--timed 20] [--rows]
"""

import random
from collections.abc import Sequence
from itertools import product
from pathlib import Path

import click
import numpy as np
import torch
from numpy.typing import NDArray

from askwhy import Client
from askwhy.v1.model_pb2 import GradientsRequest, Query
from askwhy_server import local
from askwhy_server.attribution.feature_groups import group_features
from askwhy_server.datasets import Example
from askwhy_server.inference.batch import AnyBatch, collate_rows
from askwhy_server.inference.config import ModelSettings
from askwhy_server.inference.network import compute_alpha_derivatives
from askwhy_server.loading.loader import load_model
from benchmarks.measurement import print_table, sample_examples, time_call
from benchmarks.speed.reference import compute_relative_error, format_error_percentiles

PAPER_STEPS, REFERENCE_STEPS = 2_000, 640
BATCH_SIZES = (50, 125, 250, 500)


class RiemannSum:
    """Integrated Gradients by the midpoint rule in plain torch, on the served network."""

    def __init__(self, model: str) -> None:
        self.runner = load_model(model, ModelSettings(model, device="cpu"))
        self.batch_size, self.vectorize = BATCH_SIZES[1], False

    def compute_scores(
        self, example: Example, step_count: int, first_output: int = 0
    ) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Return scores [output, word or marker] and peak probabilities, from `first_output` on."""
        runner, context = self.runner, example.load_context()
        (prediction,) = runner.predict_sync(context, [Query(question=example.question)])
        request = GradientsRequest(
            context=context, question=example.question, target=prediction.target, positions=[1]
        )
        (row,) = runner.preprocess_gradients(request).rows
        single_row = collate_rows([row])

        def compute_log_probs(batch: AnyBatch) -> torch.Tensor:
            return runner.backend.network.compute_log_probs(batch)[:, first_output:]

        def build_batch(alphas: torch.Tensor) -> AnyBatch:
            batch = single_row.map_rows(
                lambda _, tensor: tensor.expand(len(alphas), *tensor.shape[1:])
            )
            return batch._replace(alphas=batch.alphas * alphas[:, None])

        gradient_sum, peaks = 0.0, 0.0
        for alphas in ((torch.arange(step_count) + 0.5) / step_count).split(self.batch_size):
            log_probs, gradients = compute_alpha_derivatives(
                compute_log_probs, build_batch(alphas), vectorize=self.vectorize
            )
            probabilities = log_probs.double().exp().numpy()
            gradient_sum += (probabilities[..., None] * gradients.numpy()).sum(0)
            peaks = np.maximum(peaks, probabilities.max(0))
        word_matrix = group_features(example.question, prediction.features).matrix
        return row.select_features([gradient_sum / step_count])[0] @ word_matrix, peaks

    def tune_batching(self, example: Example) -> None:
        """Select the `batch_size` and `vectorize` that are fastest on `example`."""
        seconds = {}
        for configuration in product(BATCH_SIZES, (False, True)):
            self.batch_size, self.vectorize = configuration
            self.compute_scores(example, self.batch_size, 1)
            seconds[configuration] = time_call(self.compute_scores, example, 1_000, 1)[0]
        self.batch_size, self.vectorize = min(seconds, key=seconds.__getitem__)


def print_errors(client: Client, reference: RiemannSum, examples: Sequence[Example]) -> None:
    """Print each target's relative error against a sum of REFERENCE_STEPS steps."""
    explanations, example_errors = [], []
    for example in examples:
        explanations.append(
            explanation := client.explain(example.question, context=example.load_context())
        )
        scores = [
            [feature.score for feature in (*target.words, *target.markers)]
            for target in (explanation, *explanation.steps)
        ]
        example_errors.append(
            compute_relative_error(scores, *reference.compute_scores(example, REFERENCE_STEPS))
        )
    errors = np.array(example_errors)
    names = ["answer", *(step.name for step in explanations[0].steps), "maximum over targets"]
    columns = zip(names, [*errors.T, errors.max(1)], strict=True)
    print_table(
        [
            {"Target": name, "Error: median / p95 / max": format_error_percentiles(column)}
            for name, column in columns
        ]
    )
    estimates, evaluation_counts, converged = np.transpose(
        [(item.error_estimate, item.evaluations, item.converged) for item in explanations]
    )
    print(
        f"{len(examples)} questions, {evaluation_counts.mean():.1f} gradient evaluations each; "
        f"{converged.mean():.0%} converged, and the estimate bounds the maximum error on "
        f"{np.mean(errors.max(1) <= estimates):.0%}\n"
    )


def print_latencies(client: Client, reference: RiemannSum, examples: Sequence[Example]) -> None:
    """Time both methods alternately, warm and uncached. The sum omits the answer's output."""
    warmup_example, *examples = examples
    timings = []
    reference.tune_batching(warmup_example)
    client.explain(warmup_example.question, context=warmup_example.load_context())
    for example in examples:
        seconds, explanation = time_call(
            client.explain, example.question, context=example.load_context()
        )
        assert not explanation.cached
        timings.append((seconds, time_call(reference.compute_scores, example, PAPER_STEPS, 1)[0]))
    askwhy_seconds, reference_seconds = np.mean(timings, 0)
    result = {
        "Questions": len(examples),
        "askwhy through `local()`": f"{1000 * askwhy_seconds:.0f} ms",
        f"{PAPER_STEPS:,}-step sum": f"{1000 * reference_seconds:,.0f} ms",
        "Batch size of the sum": reference.batch_size,
        "Speedup": f"{reference_seconds / askwhy_seconds:.1f}x",
    }
    print_table([result])


def print_long_table_latencies(client: Client) -> None:
    """Time the first explanation on a table, which includes parsing it, and the next one."""
    rng, results = random.Random(0), []
    for row_count in (50, 5_000, 20_000):
        table = [["Shop", "City", "Opened", "Staff", "Sales"]] + [
            [
                f"Shop {index}",
                rng.choice(["Oslo", "Lima", "Pune"]),
                f"{rng.randint(1, 28)} May {rng.randint(1950, 2020)}",
                rng.randint(1, 90),
                f"${rng.randint(1, 10**7):,}",
            ]
            for index in range(row_count)
        ]
        cold_seconds, _ = time_call(
            client.explain, "Which shop has the highest sales?", table=table
        )
        warm_seconds, _ = time_call(client.explain, "How many shops are in Lima?", table=table)
        latencies = {"First question": f"{cold_seconds:.2f} s", "Next": f"{warm_seconds:.2f} s"}
        results.append({"Rows": f"{row_count:,}", **latencies})
    print_table(results)


@click.command(help=__doc__)
@click.argument("data_path", metavar="DATA", type=Path)
@click.option("--model", default="neural-programmer")
@click.option("--limit", default=100, help="Number of questions whose errors are measured.")
@click.option("--timed", "timed_count", default=20, help="Number of further questions to time.")
@click.option("--rows", "time_long_tables", is_flag=True, help="Also time long tables.")
@click.option("--seed", default=0)
def main(
    data_path: Path, model: str, limit: int, timed_count: int, time_long_tables: bool, seed: int
) -> None:
    examples = sample_examples(data_path, limit + timed_count + 1, seed)
    with local(model, device="cpu") as client:
        if timed_count:
            print_latencies(client, RiemannSum(model), examples[limit:])
        if time_long_tables:
            print_long_table_latencies(client)
        if limit:
            print_errors(client, RiemannSum(model), examples[:limit])


if __name__ == "__main__":
    main()
