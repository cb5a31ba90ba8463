"""Compares an ONNX export with its source model: scores at equal step counts, and latency.

python -m benchmarks.speed.onnx_parity dev-v1.1.json EXPORT_DIRECTORY [--model M]
"""

from pathlib import Path

import click
import numpy as np

from askwhy.v1.attribution_pb2 import Explanation
from askwhy_server import local
from askwhy_server.datasets import read_dataset
from askwhy_server.loading.onnx_export.manifest import Manifest
from benchmarks.measurement import print_table, time_call
from benchmarks.speed.reference import compute_relative_error


def compute_score_error(actual: Explanation, expected: Explanation) -> float:
    scores = [word.score for word in actual.words]
    expected_scores = [word.score for word in expected.words]
    max_probability = max(expected.probability, expected.baseline_probability)
    return float(compute_relative_error(scores, expected_scores, max_probability))


@click.command(help=__doc__)
@click.argument("data_path", metavar="DATA", type=Path)
@click.argument("export_directory", type=Path)
@click.option("--model", help="Default: the hub or bundled model in the export's manifest.")
@click.option("--limit", default=8)
@click.option("--seed", default=0)
@click.option("--steps", "step_count", default=12)
@click.option("--device", default="cpu")
def main(
    data_path: Path,
    export_directory: Path,
    model: str | None,
    limit: int,
    seed: int,
    step_count: int,
    device: str,
) -> None:
    model = model or Manifest.read(export_directory).source
    examples = read_dataset(data_path).sample(limit, seed)
    latencies, errors, same_answer_count = [], [], 0
    with (
        local(model, device=device, precision="float32") as torch_client,
        local(export_directory, device=device, backend="onnx") as onnx_client,
    ):
        # The backends are interleaved, so that background load affects both equally.
        for example in examples:
            arguments = {"context": example.load_context(), "steps": step_count}
            torch_seconds, expected = time_call(torch_client.explain, example.question, **arguments)
            onnx_seconds, actual = time_call(onnx_client.explain, example.question, **arguments)
            latencies.append((torch_seconds, onnx_seconds))
            errors.append(compute_score_error(actual, expected))
            same_answer_count += actual.answer == expected.answer
    torch_latency, onnx_latency = np.mean(latencies, 0)
    row = {
        "Model": model,
        "Same answer": f"{same_answer_count} of {len(examples)}",
        "Max relative error": f"{max(errors):.4%}",
        "torch latency (s)": f"{torch_latency:.2f}",
        "ONNX latency (s)": f"{onnx_latency:.2f}",
        "ONNX / torch": f"{onnx_latency / torch_latency:.2f}",
    }
    print_table([row])


if __name__ == "__main__":
    main()
