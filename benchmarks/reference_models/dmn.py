"""Benchmarks of the Dynamic Modular Network: accuracy, ablations, layouts, speed and error.

Completed training runs in --out are reused, and interrupted ones are resumed.
"""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import batched, product
from pathlib import Path
from statistics import median

import click
import msgspec
import numpy as np
import torch
from torch import Tensor, nn

from askwhy import Client
from askwhy.limits import MAX_STEPS
from askwhy.v1.attribution_pb2 import Explanation, Step
from askwhy_server import local
from askwhy_server.attribution.quadrature import SCALE_FLOOR
from askwhy_server.datasets import Example
from askwhy_server.datasets.clevr import ProgramNode
from askwhy_server.datasets.compression import read_data_file
from askwhy_server.inference.backends.memory import retain_freed_memory
from askwhy_server.reference_models import find_checkpoint
from askwhy_server.reference_models.dmn.config import ModelConfig
from askwhy_server.reference_models.dmn.dataset import Collator, Sample, read_samples
from askwhy_server.reference_models.dmn.evaluation import (
    SampleResult,
    evaluate_samples,
    group_scores,
)
from askwhy_server.reference_models.dmn.executor import Executor
from askwhy_server.reference_models.dmn.experts import expert_layout
from askwhy_server.reference_models.dmn.image_encoder import ImageEncoding
from askwhy_server.reference_models.dmn.layouts import SIGNATURES, Layout, decode_layout
from askwhy_server.reference_models.dmn.modules import ModuleInputs
from askwhy_server.reference_models.dmn.network import ModularNetwork
from askwhy_server.reference_models.training import resolve_settings, train_network
from askwhy_server.reference_models.vision.features import cache_features, check_images
from askwhy_server.reference_models.vision.image_resize import ImageResize
from askwhy_server.storage.checkpoint import Checkpoint
from askwhy_server.training.task import TrainingJob
from askwhy_server.training.weights import load_weights
from benchmarks.measurement import print_table, sample_examples, time_call
from benchmarks.reproduce.estimates import MetricEstimate, write_metrics
from benchmarks.speed.reference import compute_relative_error, format_error_percentiles

VARIANTS = {
    "full": {},
    "cloning": {"reinforce": 0},
    "scratch": {"reinforce": 1, "entropy": 0.01, "max_modules": 5},  # N2NMN's policy search.
    "no-attention": {"attention": False},
    "fixed-parser": {"parser": True},
    "question-only": {"question_only": True},
}
_COMPARISONS = ("compare", "equal_to", "greater_than", "less_than")
# The terminal modules that belong to each column of the paper's Table II.
_PAPER_COLUMNS = {
    "exist": ("exist",),
    "count": ("count",),
    "yes-no": ("exist", *_COMPARISONS),
    "compare": _COMPARISONS,
}
_BOOTSTRAP_COUNT = 10_000

main = click.Group(help=__doc__)


def load_model(model: str | Path, samples: Sequence[Sample]) -> tuple[ModularNetwork, Collator]:
    """Load the checkpoint `model`, and cache the image features of `samples`."""
    checkpoint = find_checkpoint(str(model)) or Checkpoint.open(Path(model))
    config = checkpoint.parse_config(ModelConfig)
    network, features = load_weights(checkpoint, ModularNetwork(config)).eval(), None
    if samples and not config.question_only:
        resize = ImageResize(config.image_width, config.image_height)
        images = (sample.image for sample in samples)
        features = cache_features(images, resize, network.backbone or nn.Identity())
    return network, Collator(config, features)


def evaluate_model(model: str | Path, samples: Sequence[Sample]) -> list[SampleResult]:
    return list(evaluate_samples(*load_model(model, samples), samples))


def write_folds(data: Path, fold_count: int, directory: Path) -> list[tuple[Path, Path]]:
    """Write cross-validation folds that are disjoint by image. Return the (train, test) paths."""
    samples = read_samples(data)[0]
    digests = check_images([sample.image for sample in samples], lambda _: None)
    folds = []
    for fold in range(fold_count):
        train_lines, test_lines = [], []
        for question, image, answers, *_ in samples:
            record = {"question": question, "image": str(image), "answers": answers}
            is_test = int(digests[image], 16) % fold_count == fold
            (test_lines if is_test else train_lines).append(json.dumps(record) + "\n")
        train_file, test_file = directory / f"train-{fold}.jsonl", directory / f"test-{fold}.jsonl"
        train_file.write_text("".join(train_lines))
        test_file.write_text("".join(test_lines))
        folds.append((train_file, test_file))
    return folds


def estimate_paired_difference(
    first: list[SampleResult], second: list[SampleResult]
) -> MetricEstimate:
    """Return the mean score of `first` minus `second`, with a 95% cluster bootstrap over images."""
    differences = 100 * np.array([a.score - b.score for a, b in zip(first, second, strict=True)])
    clusters = np.unique([str(result.sample.image) for result in first], return_inverse=True)[1]
    totals, sizes = np.bincount(clusters, differences), np.bincount(clusters)
    resamples = np.random.default_rng(0).integers(len(totals), size=(_BOOTSTRAP_COUNT, len(totals)))
    low, high = np.percentile(totals[resamples].sum(1) / sizes[resamples].sum(1), [2.5, 97.5])
    return MetricEstimate(differences.mean(), len(differences), (low, high))


def report_accuracy(variants: Mapping[str, list[SampleResult]], is_clevr: bool, directory: Path):
    """Print each variant's accuracy and its difference from the full model, and save both."""
    metrics, rows = {}, {}
    for name, results in variants.items():
        scores = group_scores(results)
        groups = {"overall": scores.pop("accuracy")} | scores
        for group, modules in _PAPER_COLUMNS.items() if is_clevr else ():
            groups[group] = [
                score for sample, score, _ in results if sample.expert_layout[-1] in modules
            ]
        for group, values in groups.items():
            if values:
                group = group.replace("yes_no", "yes-no")
                metrics[f"{name}/{group}"] = metric = MetricEstimate(
                    100 * np.mean(values), len(values)
                )
                row = rows.setdefault(group, {"": group, "Questions": len(values)})
                row[name] = f"{metric.value:.1f}"
    print_table(list(rows.values()))
    reference = "full-short" if "full-short" in variants else "full"
    for name, results in variants.items():
        if reference in variants and not name.startswith("full"):
            label = f"{reference} minus {name}"
            metrics[label] = metric = estimate_paired_difference(variants[reference], results)
            print(
                f"{label}: {metric.value:+.1f} ({metric.bounds[0]:+.1f} to {metric.bounds[1]:+.1f})"
            )
    write_metrics(directory, metrics)


@main.command("accuracy")
@click.argument("data", type=Path)
@click.option("--out", "directory", type=Path, required=True)
@click.option("--model", help="Evaluate this trained model as the variant `full`.")
@click.option("--train", "train_data", type=Path, help="Train each variant on this file.")
@click.option("--folds", type=click.IntRange(2), help="Cross-validate on DATA instead (not CLEVR).")
@click.option("--only", multiple=True, type=click.Choice(list(VARIANTS)))
@click.option("--preset", default="small")
@click.option("--set", "overrides", multiple=True)
def measure_accuracy(data, directory, model, train_data, folds, only, preset, overrides):
    """Measure each variant's accuracy on DATA, by family and by the paper's columns."""
    directory.mkdir(parents=True, exist_ok=True)
    settings = resolve_settings("dmn", preset, overrides)
    splits = write_folds(data, folds, directory) if folds else [(train_data, data)]
    test_sets, styles, _ = zip(*(read_samples(test_file) for _, test_file in splits), strict=True)
    samples = [sample for test_set in test_sets for sample in test_set]
    results = {"full": evaluate_model(model, samples)} if model else {}
    for variant in (only or VARIANTS) if train_data or folds else ():
        name = "full-short" if model and variant == "full" else variant
        results[name] = []
        for fold, (train_file, test_file) in enumerate(splits):
            job = TrainingJob(train_file, directory / f"{name}-{fold}", test_file)
            record = train_network("dmn", job, replace(settings, **VARIANTS[variant]))
            if not record.is_finished:
                raise click.Abort
            print(f"{job.output_directory.name}: {record.cpu_seconds:.0f} CPU seconds", flush=True)
            results[name] += evaluate_model(job.output_directory, test_sets[fold])
    report_accuracy(results, styles[0] == "clevr", directory)


@main.command("layouts")
@click.argument("files", nargs=-1, type=Path, required=True)
@click.option("--model", default="dmn")
@click.option("--out", "directory", type=Path)
def measure_layout_accuracy(files, model, directory):
    """Compare the policy's layouts with the expert's on CLEVR question FILES, without images."""
    network, collator = load_model(model, [])
    matches = defaultdict(list)
    for file in files:
        for record in json.loads(read_data_file(file))["questions"]:
            expected = expert_layout(msgspec.convert(record["program"], list[ProgramNode]))
            sample = Sample(record["question"], file, (), expected, "")
            batch = collator.collate_samples([sample], np.random.default_rng(0))
            module_ids = network.decoder.generate_layouts(network.encoder(batch.ids, batch.mask))
            is_official = record.get("question_family_index", -1) >= 0
            for group in ("all", "official" if is_official else "unofficial"):
                matches[f"full/layout {group}"].append(
                    decode_layout(module_ids[0].tolist()) == expected
                )
    metrics = {
        name: MetricEstimate(100 * np.mean(values), len(values)) for name, values in matches.items()
    }
    print_table(
        [
            {"": name, "Questions": metric.count, "%": f"{metric.value:.1f}"}
            for name, metric in metrics.items()
        ]
    )
    if directory:
        directory.mkdir(parents=True, exist_ok=True)
        write_metrics(directory, metrics)


def execute_unbatched(
    executor: Executor,
    layouts: Sequence[Layout],
    texts: Tensor,
    images: ImageEncoding,
    image_indices: Tensor,
) -> Tensor:
    """Compute the logits of `executor` with a stack machine, one module instance at a time."""
    logits = []
    for layout, row_texts, image_index in zip(layouts, texts, image_indices[:, None], strict=True):
        stack: list[Tensor] = []
        for name, text in zip(layout, row_texts[:, None], strict=False):
            maps = [stack.pop() for _ in range(SIGNATURES[name].arity)][::-1]
            stack.append(executor.get_module(name)(ModuleInputs(images, image_index, text, maps)))
        logits.append(stack.pop())
    return torch.cat(logits)


@main.command("executor")
@click.argument("data", type=Path)
@click.option("--model", default="dmn")
@click.option("--batch", "batch_sizes", multiple=True, default=(16, 64, 96, 256))
def measure_executor_latency(data, model, batch_sizes):
    """Time batched and unbatched execution: the median of 9 batches, after 1 warmup batch."""
    retain_freed_memory()
    samples, rows = read_samples(data)[0][: 10 * max(batch_sizes)], []
    network, collator = load_model(model, samples)
    implementations = (
        lambda *inputs: network.executor(*inputs).logits,
        partial(execute_unbatched, network.executor),
    )
    for with_backward, batch_size in product((False, True), batch_sizes):
        timings = [[], []]
        for chunk in batched(samples[: 10 * batch_size], batch_size):
            batch = collator.collate_samples(chunk, np.random.default_rng(0))
            with torch.no_grad():
                question = network.encoder(batch.ids, batch.mask)
                module_ids = network.decoder.generate_layouts(question)
                images = network.sight(batch.images)
                texts = network.decoder(question, module_ids).texts
            for tensor in (texts, *images[:-1]):
                tensor.requires_grad_(with_backward)
            layouts = [decode_layout(row) for row in module_ids.tolist()]
            for execute, durations in zip(implementations, timings, strict=True):
                with torch.set_grad_enabled(with_backward):
                    seconds, logits = time_call(
                        execute, layouts, texts, images, batch.image_indices
                    )
                if with_backward:
                    seconds += time_call(logits.sum().backward)[0]
                durations.append(seconds)
        batched_ms, unbatched_ms = (1000 * median(durations[1:]) for durations in timings)
        rows.append(
            {
                "Batch size": batch_size,
                "Pass": "forward and backward" if with_backward else "forward",
                "Batched, ms": f"{batched_ms:.1f}",
                "Unbatched, ms": f"{unbatched_ms:.1f}",
                "Speedup": f"{unbatched_ms / batched_ms:.1f}x",
            }
        )
    print_table(rows)


def get_word_scores(explanation: Explanation | Step) -> list[float]:
    return [word.score for word in explanation.words]


def satisfies_completeness(explanation: Explanation | Step) -> bool:
    scores = get_word_scores(explanation)
    residual = abs(sum(scores) - explanation.probability + explanation.baseline_probability)
    return residual <= 0.002 * max(np.abs(scores).sum(), SCALE_FLOOR)


def compute_reference_explanation(client: Client, example: Example) -> Explanation:
    """Explain with 640 steps, or with MAX_STEPS if a module's probability is too steep for 640."""
    for step_count in (640, MAX_STEPS):
        reference = client.explain(
            example.question, context=example.load_context(), steps=step_count
        )
        if all(map(satisfies_completeness, [reference, *reference.steps])):
            return reference
    raise click.ClickException(
        f"question {example.id} violates completeness at {MAX_STEPS:,} steps"
    )


@main.command("error")
@click.argument("data", type=Path)
@click.option("--model", default="dmn")
@click.option("--limit", default=200)
def measure_attribution_error(data, model, limit):
    """Measure the word scores' relative error, for the answer and for each layout choice."""
    errors, evaluation_counts = {"answer": [], "layout choices": []}, []
    with local(model=model) as client:
        for example in sample_examples(data, limit, seed=0):
            explanation = client.explain(example.question, context=example.load_context())
            reference = compute_reference_explanation(client, example)
            evaluation_counts.append(explanation.evaluations)
            pairs = zip(
                [explanation, *explanation.steps], [reference, *reference.steps], strict=True
            )
            for actual, expected in pairs:
                scores = get_word_scores(actual), get_word_scores(expected)
                target = "answer" if actual is explanation else "layout choices"
                errors[target].append(compute_relative_error(*scores, expected.probability))
    print_table(
        [
            {
                "": target,
                "Count": len(values),
                "Median / p95 / max": format_error_percentiles(values),
            }
            for target, values in errors.items()
        ]
    )
    print(f"Median gradient evaluations per explanation: {median(evaluation_counts):.0f}")


if __name__ == "__main__":
    main()
