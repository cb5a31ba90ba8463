"""Measures what 16-bit weights and products change in a language model's answers and scores.

Without a GPU, each product is computed in float32 and rounded, as a GPU's kernels do.

python -m benchmarks.speed.half_weights dev-v1.1.json --limit 12
"""

import asyncio
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from askwhy.v1 import model_pb2 as pb
from askwhy.v1.attribution_pb2 import ExplainRequest, Explanation
from askwhy.v1.types_pb2 import TRAFFIC_INTERACTIVE
from askwhy_server.attribution.integrated_gradients import compute_explanation
from askwhy_server.datasets import Example
from askwhy_server.inference.backends.devices import CUDA_LIMITS
from askwhy_server.inference.backends.mixed_precision import HALF_DTYPES
from askwhy_server.inference.backends.torch_backend import TorchBackend
from askwhy_server.inference.config import ModelSettings
from askwhy_server.inference.runner import ModelRunner
from askwhy_server.loading.backend_factory import create_gpu_backend
from askwhy_server.loading.loader import load_adapter
from askwhy_server.model_client.session import ModelSession
from benchmarks.measurement import print_table, sample_examples
from benchmarks.speed.reference import compute_relative_error, format_error_percentiles

_REFERENCE_TOLERANCE = 0.005


class RoundedProducts(TorchDispatchMode):
    """A CPU without 16-bit instructions is tens of times faster this way."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.__name__.split(".")[0] in {"mm", "addmm", "bmm"} and args[0].dtype in HALF_DTYPES:
            return op(*(tensor.float() for tensor in args), **kwargs or {}).to(args[0].dtype)
        return op(*args, **kwargs or {})


class SynchronousClient:
    """A `ModelClient` that runs on the caller's thread, to which a dispatch mode applies."""

    def __init__(self, runner: ModelRunner) -> None:
        self.runner = runner

    async def describe(self, request: pb.DescribeRequest) -> pb.DescribeResponse:
        return pb.DescribeResponse(
            capabilities=self.runner.capabilities,
            round_width=CUDA_LIMITS.round_width,
            log_probability_noise=self.runner.backend.log_prob_noise,
        )

    async def predict(self, request: pb.PredictRequest) -> pb.PredictResponse:
        return self.runner.run_sync(self.runner.preprocess_prediction(request))

    async def compute_gradients(self, request: pb.GradientsRequest) -> pb.GradientsResponse:
        return self.runner.run_sync(self.runner.preprocess_gradients(request))


async def explain_example(runner: ModelRunner, example: Example, **options: Any) -> Explanation:
    context = example.load_context()
    session = await ModelSession.open(SynchronousClient(runner), "", context, TRAFFIC_INTERACTIVE)
    request = ExplainRequest(
        question=example.question, context=context, attribute="both", **options
    )
    return await compute_explanation(request, session)


def format_errors(pairs: list[tuple[Explanation, Explanation]], field: str) -> str:
    errors = []
    for pair in pairs:
        actual, expected = ([item.score for item in getattr(e, field)] for e in pair)
        errors.append(float(compute_relative_error(actual, expected, pair[1].probability)))
    return format_error_percentiles(errors)


@click.command(help=__doc__)
@click.argument("data_path", metavar="DATA", type=Path)
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--limit", default=12)
@click.option("--longest", "max_characters", default=600, help="Passage length in characters.")
def main(data_path: Path, model: str, limit: int, max_characters: int) -> None:
    examples = sample_examples(data_path, limit, 0, max_characters)
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    adapter = load_adapter(model, ModelSettings())
    runner = ModelRunner(model, adapter, TorchBackend(adapter.load_network(), device))
    references = [
        asyncio.run(explain_example(runner, e, tolerance=_REFERENCE_TOLERANCE)) for e in examples
    ]
    for precision in ("float16", "bfloat16"):
        with RoundedProducts() if device.type == "cpu" else nullcontext():
            backend = create_gpu_backend(model, adapter, device, precision)
            runner = ModelRunner(model, adapter, backend)
            results = [asyncio.run(explain_example(runner, example)) for example in examples]
        pairs = [(a, b) for a, b in zip(results, references, strict=True) if a.answer == b.answer]
        row = {
            "Precision": precision,
            "Float32's answer": f"{len(pairs)} of {limit}",
            "Gradient evaluations": f"{np.mean([result.evaluations for result in results]):.3g}",
            "Word error: median / p95 / max": format_errors(pairs, "words"),
            "Source error": format_errors(pairs, "sources"),
        }
        print_table([row])


if __name__ == "__main__":
    main()
