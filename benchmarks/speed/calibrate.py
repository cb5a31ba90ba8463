"""Replays the adaptive quadrature on recorded references, to tune and check its error estimate.

python -m benchmarks.speed.calibrate dev-v1.1.json --seed 1
"""

import asyncio
from pathlib import Path

import click
import numpy as np

from askwhy_server import local
from askwhy_server.attribution.quadrature import FloatArray, Integral, integrate_adaptively
from benchmarks.measurement import DEFAULT_MODEL, print_table, sample_examples
from benchmarks.speed.reference import Reference, format_error_percentiles, load_reference


def replay_quadrature(
    reference: Reference, tolerance: float, round_width: int
) -> tuple[Integral, list[int]]:
    """Integrate the interpolated `reference`. Return the integral and each round's alpha count."""
    round_sizes = []

    async def evaluate_path(alphas: FloatArray) -> tuple[FloatArray, FloatArray]:
        round_sizes.append(len(alphas))
        log_probs, gradients = reference.interpolate_path(alphas)
        return log_probs[:, None], gradients[:, None]

    return asyncio.run(integrate_adaptively(evaluate_path, tolerance, round_width)), round_sizes


@click.command(help=__doc__)
@click.argument("data_path", metavar="DATA", type=Path)
@click.option("--model", default=DEFAULT_MODEL)
@click.option("--limit", default=60)
@click.option("--seed", default=0)
@click.option("--longest", "max_characters", type=int, help="Maximum passage length in characters.")
def main(data_path: Path, model: str, limit: int, seed: int, max_characters: int | None) -> None:
    examples = sample_examples(data_path, limit, seed, max_characters)
    with local(model, precision="float32") as client:
        references = [load_reference(client, model, example) for example in examples]
    rows = []
    for tolerance, round_width in ((0.05, 3), (0.02, 3), (0.005, 3), (0.02, 12), (0.02, 16)):
        errors, error_estimates, evaluation_counts, round_counts = [], [], [], []
        for reference in references:
            integral, round_sizes = replay_quadrature(reference, tolerance, round_width)
            errors.append(reference.compute_error(integral.scores[0]))
            error_estimates.append(integral.error_estimate)
            evaluation_counts.append(integral.evaluation_count)
            round_counts.append(len(round_sizes))
        rows.append(
            {
                "Tolerance": tolerance,
                "Round width": round_width,
                "Gradient evaluations": f"{np.mean(evaluation_counts):.1f}",
                "Rounds": f"{np.mean(round_counts):.1f}",
                "Error: median / p95 / max": format_error_percentiles(errors),
                "Error bound coverage": f"{np.mean(np.less_equal(errors, error_estimates)):.0%}",
            }
        )
    print_table(rows)


if __name__ == "__main__":
    main()
