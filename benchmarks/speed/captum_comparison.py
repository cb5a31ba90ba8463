"""Compares askwhy on each available backend with Captum: latency, throughput, error and memory.

python -m benchmarks.speed dev-v1.1.json [--model M] [--onnx EXPORT_DIRECTORY] [--out table.md]
python -m benchmarks.speed --random-weights
"""

import multiprocessing
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import click
import numpy as np
import torch

from askwhy_server import local
from askwhy_server.datasets import Example
from askwhy_server.inference.telemetry import disable_telemetry
from askwhy_server.reference_models import find_checkpoint
from benchmarks.measurement import (
    DEFAULT_MODEL,
    get_memory_megabytes,
    print_table,
    sample_examples,
    time_call,
)
from benchmarks.speed import random_weights
from benchmarks.speed.captum_rules import compute_rule_error, find_cheapest_rule
from benchmarks.speed.explainers import (
    AskwhyExplainer,
    CaptumExplainer,
    Explainer,
    RoundSizes,
    TunedCaptum,
)
from benchmarks.speed.reference import Reference, format_error_percentiles, load_reference
from benchmarks.speed.stock import IntegrationRule

BATCH_SIZES = (2, 5, 10, 25, 50)
# The Captum explainer has no sliding windows, so a timed passage must fit in one.
MAX_TIMED_CHARACTERS = 1_400


@dataclass
class BenchmarkCase:
    """One row of the result table."""

    name: str
    explainer: Explainer
    errors: Sequence[float] = ()
    evaluation_count: float = 0
    error_bound_coverage: str = ""


def find_fastest_batch_size(captum: CaptumExplainer, example: Example) -> int:
    with captum.open() as explain:
        explain(example, IntegrationRule(n_steps=2))
        seconds = {
            batch_size: time_call(
                explain, example, IntegrationRule(internal_batch_size=batch_size)
            )[0]
            for batch_size in BATCH_SIZES
        }
    return min(seconds, key=seconds.__getitem__)


def measure_peak_memory(explainer: Explainer, example: Example) -> str:
    """Explain `example` in a new process, and return its peak host and GPU memory as text."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(_measure_in_process, explainer, example).result()


def _measure_in_process(explainer: Explainer, example: Example) -> str:
    with explainer.open() as explain:
        explain(example)
    gpu_megabytes = torch.cuda.max_memory_allocated() / 2**20 if torch.cuda.is_available() else 0
    gpu_suffix = f" + {gpu_megabytes:,.0f} on the GPU" if gpu_megabytes else ""
    return f"{get_memory_megabytes('VmHWM'):,.0f} MB{gpu_suffix}"


def create_askwhy_cases(
    model: str, onnx_directory: str | None, round_sizes: RoundSizes | None, only_device: str | None
) -> list[BenchmarkCase]:
    """Return a case for each available backend and device, beginning with torch on any GPU."""
    configurations = [("torch", model, "cuda")] if torch.cuda.is_available() else []
    configurations.append(("torch", model, "cpu"))
    if onnx_directory:
        disable_telemetry()
        import onnxruntime

        configurations.append(("onnx", onnx_directory, "cpu"))
        if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
            configurations.append(("onnx", onnx_directory, "cuda"))
    return [
        BenchmarkCase(
            f"askwhy, {backend} {device}", AskwhyExplainer(source, backend, device, round_sizes)
        )
        for backend, source, device in configurations
        if only_device in {None, device}
    ]


def measure_errors(
    case: BenchmarkCase, examples: Sequence[Example], references: Sequence[Reference]
) -> None:
    """Set the errors, mean evaluation count and error bound coverage of an askwhy `case`."""
    with case.explainer.open() as explain:
        explanations = [explain(example) for example in examples]
    case.errors = [
        reference.compute_error([word.score for word in explanation.words])
        for reference, explanation in zip(references, explanations, strict=True)
    ]
    case.evaluation_count = np.mean([explanation.evaluations for explanation in explanations])
    error_estimates = [explanation.error_estimate for explanation in explanations]
    case.error_bound_coverage = f"{np.mean(np.less_equal(case.errors, error_estimates)):.0%}"


def measure_latencies(
    cases: Sequence[BenchmarkCase],
    warmup_example: Example,
    examples: Sequence[Example],
    references_by_id: Mapping[str, Reference],
) -> np.ndarray:
    """Return each case's mean latency in seconds on `examples`.

    The cases run interleaved in this process, after a warm-up and without cache hits. With
    references, this also prints how far Captum's measured errors are from `compute_rule_error`.
    """
    seconds, discrepancies = np.zeros((len(examples), len(cases))), [0.0]
    with ExitStack() as stack:
        explain_functions = [stack.enter_context(case.explainer.open()) for case in cases]
        for case, explain in zip(cases, explain_functions, strict=True):
            if isinstance(case.explainer, CaptumExplainer):
                batch_size = case.explainer.rule.internal_batch_size
                explain(
                    warmup_example,
                    IntegrationRule(n_steps=batch_size, internal_batch_size=batch_size),
                )
            else:
                explain(warmup_example)
        for row, example in enumerate(examples):
            for column, (case, explain) in enumerate(zip(cases, explain_functions, strict=True)):
                seconds[row, column], result = time_call(explain, example)
                if references_by_id and isinstance(case.explainer, CaptumExplainer):
                    reference = references_by_id[example.id]
                    error = reference.compute_error(result.token_scores @ reference.token_to_word)
                    replayed_error = compute_rule_error(reference, case.explainer.rule)
                    discrepancies.append(abs(error - replayed_error))
    if references_by_id:
        print(f"Captum's measured errors are within {max(discrepancies):.2%} of the replayed ones.")
    return seconds.mean(0)


@click.command(help=__doc__)
@click.argument("data_path", metavar="[DATA]", type=Path, required=False)
@click.option("--model", default=DEFAULT_MODEL)
@click.option("--onnx", "onnx_directory", help="The model's export, from `askwhy export`.")
@click.option("--device", "only_device", type=click.Choice(["cpu", "cuda"]), help="Default: both.")
@click.option("--limit", default=60, help="Number of questions whose error is measured.")
@click.option("--timed", "timed_count", default=8, help="Number of those questions that are timed.")
@click.option("--seed", default=0)
@click.option("--longest", "max_characters", type=int, help="Maximum passage length in characters.")
@click.option("--batch-size", type=int, help="Captum's batch size. Default: the fastest of five.")
@click.option("--brief", is_flag=True, help="Skip throughput, memory and Captum at equal error.")
@click.option(
    "--random-weights", "use_random_weights", is_flag=True, help="Run without the hub or DATA."
)
@click.option("--out", "output_path", type=Path, help="Also write the table to this file.")
def main(
    data_path: Path | None,
    model: str,
    onnx_directory: str | None,
    only_device: str | None,
    limit: int,
    timed_count: int,
    seed: int,
    max_characters: int | None,
    batch_size: int | None,
    brief: bool,
    use_random_weights: bool,
    output_path: Path | None,
) -> None:
    caption, round_sizes, references = "", None, []
    if use_random_weights:
        model = click.get_current_context().with_resource(tempfile.TemporaryDirectory())
        random_weights.save_model(Path(model))
        examples, round_sizes, equal_error_rule = random_weights.load_workload(limit)
        caption = "Random weights of DistilBERT's shape, replaying recorded step counts.\n\n"
        print(caption, end="")
    elif data_path:
        examples = sample_examples(data_path, limit, seed, max_characters)
    else:
        raise click.UsageError("give a data file, or --random-weights")

    cases = create_askwhy_cases(model, onnx_directory, round_sizes, only_device)
    device = cases[0].explainer.device
    with local(model, precision="float32") as client:
        baseline = client.describe().baseline
        predictions = [
            client.predict(example.question, context=example.load_context()) for example in examples
        ]
        if not use_random_weights:
            references = [load_reference(client, model, example) for example in examples]
    may_abstain = any(prediction.no_answer for prediction in predictions)
    captum = CaptumExplainer(model, baseline, may_abstain, device)
    short_examples = [
        example for example in examples if len(example.passage or "") < MAX_TIMED_CHARACTERS
    ]
    *timed_examples, warmup_example = short_examples[: timed_count + 1]
    batch_size = batch_size or find_fastest_batch_size(captum, timed_examples[0])
    if references:
        for case in cases:
            measure_errors(case, examples, references)
        equal_error_rule = find_cheapest_rule(references, np.percentile(cases[0].errors, 95))
    rules = {f"Captum's default, batches of {batch_size}": IntegrationRule()}
    if not brief:
        rules[f"Captum at equal error, {equal_error_rule.method}"] = equal_error_rule
    for name, rule in rules.items():
        explainer = replace(captum, rule=replace(rule, internal_batch_size=batch_size))
        errors = [compute_rule_error(reference, rule) for reference in references]
        cases.append(BenchmarkCase(name, explainer, errors, rule.n_steps))

    references_by_id = dict(zip((example.id for example in examples), references, strict=False))
    latencies = measure_latencies(cases, warmup_example, timed_examples, references_by_id)
    longest_example = max(timed_examples, key=lambda example: len(example.passage or ""))
    rows = []
    for case, latency in zip(cases, latencies, strict=True):
        row = {
            "": case.name,
            "Latency (s)": f"{latency:.3g}",
            "Relative latency": f"{latency / latencies[0]:.1f}",
            "Gradient evaluations": f"{case.evaluation_count:.3g}" if case.evaluation_count else "",
            "Error: median / p95 / max": format_error_percentiles(case.errors)
            if case.errors
            else "",
            "Error bound coverage": case.error_bound_coverage,
        }
        if not brief:
            throughput = 1 / latency
            if isinstance(case.explainer, AskwhyExplainer):
                repeat_count = 256 if device == "cuda" else 1
                throughput, utilizations = case.explainer.measure_throughput(
                    timed_examples * repeat_count
                )
                if utilizations:
                    row["GPU busy"] = f"{np.mean(utilizations):.0f}%"
            row["Requests/s"] = f"{throughput:.3g}"
            row["Peak memory"] = measure_peak_memory(case.explainer, longest_example)
        rows.append(row)
    if device == "cuda" and not brief and not find_checkpoint(model):
        tuned_captum = TunedCaptum(model, may_abstain, equal_error_rule, device)
        throughput = max(
            tuned_captum.measure_throughput(timed_examples * 8, question_count, internal_batch_size)
            for question_count in (1, 8, 32)
            for internal_batch_size in (128, 512)
        )
        name = "Captum, tuned: float16, batched, equal error"
        rows.append({"": name, "Requests/s": f"{throughput:.3g}"})
    table = print_table(rows)
    if output_path:
        output_path.write_text(caption + table)
