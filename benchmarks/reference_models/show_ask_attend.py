"""Image ablation: trains Show-Ask-Attend with and without the image, by default on three seeds.

python -m benchmarks.reference_models.show_ask_attend TRAIN TEST --out DIR [--set NAME=VALUE]...

Finished runs in DIR are reused, and interrupted ones are resumed.
"""

from dataclasses import replace
from pathlib import Path

import click
import numpy as np
import torch
from msgspec import structs
from scipy import stats

from askwhy_server.reference_models.show_ask_attend.training import Settings, ShowAskAttendTask
from askwhy_server.reference_models.training import resolve_settings, train_network
from askwhy_server.reference_models.vision.questions import read_questions
from askwhy_server.storage.checkpoint import Checkpoint
from askwhy_server.training.task import TrainingJob
from benchmarks.measurement import print_table
from benchmarks.reproduce.estimates import MetricEstimate, write_metrics

NETWORK = "show-ask-attend"
RESAMPLES = 10_000


def train_and_score(job: TrainingJob, settings: Settings) -> tuple[np.ndarray, float]:
    """Return each test question's score from 0 to 100, and the training time in CPU seconds."""
    record = train_network(NETWORK, job, settings)
    if not record.is_finished:
        raise click.Abort
    task = ShowAskAttendTask(
        replace(job, initial_checkpoint=Checkpoint.open(job.output_directory)), settings
    ).eval()
    with torch.no_grad():
        scores = list(task.score_questions(read_questions(job.dev_path)[0]))
    return 100 * np.array(scores), record.cpu_seconds


def compute_bootstrap_interval(gains: np.ndarray, images: list[Path]) -> np.ndarray:
    """Return a 95% interval for the mean of `gains` [seed, question], by seed and by image."""
    rng, image_indices = np.random.default_rng(0), np.unique(images, return_inverse=True)[1]
    totals = np.array([np.bincount(image_indices, row) for row in gains])  # [seed, image]
    seed_counts, image_counts = (
        rng.multinomial(size, [1 / size] * size, RESAMPLES) for size in totals.shape
    )
    question_counts = image_counts @ np.bincount(image_indices)
    means = (seed_counts @ totals * image_counts).sum(1) / len(gains) / question_counts
    return np.percentile(means, [2.5, 97.5])


@click.command(help=__doc__)
@click.argument("train", type=Path)
@click.argument("test", type=Path)
@click.option("--out", type=Path, required=True)
@click.option("--preset", default="small")
@click.option("--set", "overrides", multiple=True)
@click.option("--seeds", default=3, type=click.IntRange(2))
def main(
    train: Path, test: Path, out: Path, preset: str, overrides: tuple[str, ...], seeds: int
) -> None:
    settings, questions = resolve_settings(NETWORK, preset, overrides), read_questions(test)[0]
    scores, seconds = {}, {}
    for name, use_image in (("image", True), ("blind", False)):
        jobs = (TrainingJob(train, out / f"{name}-{seed}", test, seed) for seed in range(seeds))
        runs = [
            train_and_score(job, structs.replace(settings, use_image=use_image)) for job in jobs
        ]
        scores[name], seconds[name] = map(np.array, zip(*runs, strict=True))
    scores["difference"] = gains = scores["image"] - scores["blind"]
    print_table(
        [
            {"": name}
            | {f"Seed {seed}": f"{row.mean():.1f}" for seed, row in enumerate(rows)}
            | {"Mean": f"{rows.mean():.1f}"}
            | ({"CPU seconds per run": f"{seconds[name].mean():.0f}"} if name in seconds else {})
            for name, rows in scores.items()
        ]
    )
    images = [question.image for question in questions]
    print(f"{len(questions):,} questions on {len(set(images)):,} images. 95% intervals:")
    low, high = compute_bootstrap_interval(gains, images).tolist()
    print(f"{low:.1f} to {high:.1f}, over images and seeds")
    seed_interval = stats.ttest_1samp(gains.mean(1), 0).confidence_interval()
    print("{:.1f} to {:.1f}, Student's t over the seeds alone".format(*seed_interval))
    metrics = {
        name: MetricEstimate(float(rows.mean()), len(questions)) for name, rows in scores.items()
    }
    metrics["difference"] = MetricEstimate(float(gains.mean()), len(questions), (low, high))
    metrics["difference over seeds"] = MetricEstimate(
        float(gains.mean()), len(questions), (*seed_interval,)
    )
    write_metrics(out, metrics)


if __name__ == "__main__":
    main()
