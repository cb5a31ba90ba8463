"""The explainers that the benchmark compares. Each is picklable, to run in a new process."""

import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import batched, count

import torch

from askwhy import Client
from askwhy.channel import open_channel
from askwhy.v1.attribution_pb2 import Explanation
from askwhy.v1.model_pb2 import GradientsRequest, PredictRequest, Query
from askwhy.v1.model_pb2_grpc import ModelServiceStub
from askwhy_server import local
from askwhy_server.attribution.quadrature import uses_wide_rounds
from askwhy_server.datasets import Example
from benchmarks.speed.stock import (
    CaptumResult,
    IntegrationRule,
    StockExtractive,
    load_stock_explainer,
)
from tests.processes import Processes

CONCURRENCY = 64

type RoundSizes = Mapping[str, Mapping[str, list[int]]]
"""The number of alphas in each quadrature round, by example id and then "narrow" or "wide"."""


@dataclass(frozen=True)
class AskwhyExplainer:
    model: str
    backend: str
    device: str
    round_sizes: RoundSizes | None = None
    """If set, these rounds are replayed against the model server instead of integrating."""

    @contextmanager
    def open(self, address: str | None = None) -> Iterator[Callable[[Example], Explanation | None]]:
        """Yield a function that explains one example, through `address` or else `local()`."""
        request_counter = count()
        with (
            Client(address, timeout=None)
            if address
            else local(self.model, backend=self.backend, device=self.device) as client,
            open_channel(client.address, client.credentials) as channel,
        ):
            stub = ModelServiceStub(channel)
            width_key = "wide" if uses_wide_rounds(client.describe().round_width) else "narrow"

            def explain_example(example: Example) -> Explanation:
                # A unique tolerance prevents cache hits and request coalescing.
                tolerance = 0.02 + 1e-12 * next(request_counter)
                context = example.load_context()
                return client.explain(example.question, context=context, tolerance=tolerance)

            def replay_rounds(example: Example) -> None:
                question, context = example.question, example.load_context()
                queries = [Query(question=question), Query(question=question, baseline=True)]
                response = stub.Predict(PredictRequest(context=context, queries=queries))
                request = GradientsRequest(
                    context=context, question=question, target=response.predictions[0].target
                )
                for alpha_count in self.round_sizes[example.id][width_key]:
                    request.positions[:] = [0.5] * alpha_count
                    stub.Gradients(request)

            yield replay_rounds if self.round_sizes else explain_example

    def measure_throughput(self, examples: Sequence[Example]) -> tuple[float, list[int]]:
        """Load a server process from `CONCURRENCY` threads.

        Returns the explanations per second, and samples of the GPU's utilization in percent.
        """
        options = "--model", self.model, "--backend", self.backend, "--device", self.device
        with (
            tempfile.TemporaryDirectory() as directory,
            Processes(directory) as processes,
            self.open(
                processes.start_server("all", *options).wait_until_ready().address
            ) as explain,
            ThreadPoolExecutor(CONCURRENCY) as executor,
            sample_gpu_utilization() if self.device == "cuda" else nullcontext([]) as utilizations,
        ):
            start_time = time.perf_counter()
            list(executor.map(explain, examples))
            return len(examples) / (time.perf_counter() - start_time), utilizations


@contextmanager
def sample_gpu_utilization() -> Iterator[list[int]]:
    """Yield a list that has a sample for every 100 ms of the block, once the block has ended."""
    query = "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=100"
    samples: list[int] = []
    with subprocess.Popen(["nvidia-smi", "--id=0", *query], stdout=subprocess.PIPE) as process:
        try:
            yield samples
        finally:
            process.terminate()
        samples += map(int, process.communicate()[0].split())


@dataclass(frozen=True)
class CaptumExplainer:
    model: str
    baseline: str
    may_abstain: bool
    device: str
    rule: IntegrationRule = field(default_factory=IntegrationRule)

    @contextmanager
    def open(self) -> Iterator[Callable[..., CaptumResult]]:
        """Load the model, and yield a function that explains one example with an optional rule."""
        stock_model = load_stock_explainer(
            self.model, self.baseline, self.may_abstain, device=self.device
        )

        def explain_example(example: Example, rule: IntegrationRule = self.rule) -> CaptumResult:
            return stock_model.explain(example.question, example.load_context(), rule)

        yield explain_example


@dataclass(frozen=True)
class TunedCaptum:
    """Captum on a GPU, in float16 and with several questions per call."""

    model: str
    may_abstain: bool
    rule: IntegrationRule
    device: str

    def measure_throughput(
        self, examples: Sequence[Example], question_count: int, internal_batch_size: int
    ) -> float:
        """Return the explanations per second with `question_count` questions per call."""
        stock_model = StockExtractive(self.model, self.may_abstain, self.device, torch.float16)
        rule = replace(self.rule, internal_batch_size=internal_batch_size)
        sorted_examples = sorted(examples, key=lambda example: len(example.passage))

        def explain_examples(batch: Sequence[Example]) -> None:
            questions = [example.question for example in batch]
            stock_model.explain_batch(questions, [example.passage for example in batch], rule)

        explain_examples(sorted_examples[:question_count])
        start_time = time.perf_counter()
        for batch in batched(sorted_examples, question_count):
            explain_examples(batch)
        return len(examples) / (time.perf_counter() - start_time)


type Explainer = AskwhyExplainer | CaptumExplainer
