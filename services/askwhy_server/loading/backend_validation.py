"""Records an adapter's graph calls on built-in probes, to validate another backend against them.

The probes differ in row count, question length, answer length and padding. An export infers its
dynamic axes from them, and a GPU validates its optimizations, without depending on any adapter.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from askwhy.errors import InvalidInput
from askwhy.v1.model_pb2 import GradientsRequest, Query
from askwhy.v1.types_pb2 import Context, Table
from askwhy_server.context import probes
from askwhy_server.inference.adapters.base import Adapter
from askwhy_server.inference.backends.base import Backend
from askwhy_server.inference.batch import Array
from askwhy_server.inference.network import Graph, compute_gradients
from askwhy_server.inference.runner import ModelRunner

_ALPHAS = (1.0, 0.5, 0.75, 0.25, 0.0)
# Near probability 1, float32 gradients have few significant digits. A smaller sum counts as this.
_MIN_GRADIENT_SUM = 0.1


class GraphCall(NamedTuple):
    graph: Graph
    inputs: Any
    outputs: tuple[Any, ...]


class _RecordingBackend:
    is_exported = True  # Only the calls that an export can serve are recorded.

    def __init__(self, backend: Backend) -> None:
        self._backend, self.weights_digest = backend, backend.weights_digest
        self.runtime, self.batch_limits = backend.runtime, backend.batch_limits
        self.log_prob_noise = backend.log_prob_noise
        self.calls: list[GraphCall] = []

    def run[Inputs, Outputs: tuple[Any, ...]](
        self, graph: Callable[[Any, Inputs], Outputs], inputs: Inputs
    ) -> Outputs:
        outputs = self._backend.run(graph, inputs)
        self.calls.append(GraphCall(graph, inputs, outputs))
        return outputs


def record_probe_calls(name: str, adapter: Adapter[Any], backend: Backend) -> list[GraphCall]:
    """Predict and differentiate on the probes, and return every graph call that this made."""
    recorder = _RecordingBackend(backend)
    runner = ModelRunner(name, adapter, recorder)
    context, questions = probes.create_example(adapter.kinds[0])
    queries = [Query(question=question) for question in questions]
    _run_probe(runner, context, queries, _ALPHAS)
    _run_probe(runner, context, queries[:1], _ALPHAS[:1])
    for index, answer in enumerate(probes.ANSWERS_BY_QUESTION.values()):
        with suppress(InvalidInput):  # Not every model can give every answer.
            answered = [Query(question=text, answer=answer) for text in questions[: index + 1]]
            runner.predict_sync(context, answered)
            _run_probe(runner, context, answered[-1:], _ALPHAS[:2])
    # An export would take a size that never changes for a constant.
    with suppress(InvalidInput):  # Not every model reads this much.
        if context.passage:
            long_passage = f"{context.passage} {'The weather was mild. ' * 80}"
            _run_probe(runner, Context(passage=long_passage), queries[:1], _ALPHAS[:2])
        if context.table.csv:
            wide_table = Table(csv=context.table.csv.replace("\r\n", ",Open,Toll\r\n"))
            _run_probe(runner, Context(table=wide_table), queries[:1], _ALPHAS[:2])
    return recorder.calls


def _run_probe(
    runner: ModelRunner, context: Context, queries: list[Query], alphas: Sequence[float]
) -> None:
    rows = []
    for query, prediction in zip(queries, runner.predict_sync(context, queries), strict=True):
        request = GradientsRequest(
            context=context, question=query.question, target=prediction.target, positions=alphas
        )
        rows += runner.preprocess_gradients(request).rows
    runner.execute_sync(rows)


def compute_relative_error(backend: Backend, calls: Iterable[GraphCall]) -> float:
    """The largest relative error of `backend` on `calls`. Infinite for NaN or another shape."""
    errors = [0.0]
    for call in calls:
        expected, actual = (
            [output.numpy(force=True) for output in outputs]
            for outputs in (call.outputs, backend.run(call.graph, call.inputs))
        )
        if [array.shape for array in actual] != [array.shape for array in expected]:
            return np.inf
        compare = _compare_gradients if call.graph is compute_gradients else _compare_values
        with np.errstate(all="ignore"):
            errors.append(compare(expected, actual))
    return float(np.max(np.nan_to_num(errors, nan=np.inf, posinf=np.inf)))


def _compare_values(expected: Sequence[Array], actual: Sequence[Array]) -> float:
    """The largest mean error of a row. Single values among millions amplify float32 rounding."""
    errors = [
        np.abs(a - b) / (1 + np.abs(a)) if a.dtype.kind == "f" else a != b
        for a, b in zip(expected, actual, strict=True)
    ]
    return float(np.max([error.reshape(len(error), -1).mean(1).max() for error in errors]))


def _compare_gradients(expected: Sequence[Array], actual: Sequence[Array]) -> float:
    """Compares the probability, relative to its maximum, and its gradient: the integrand."""
    max_log_prob = expected[0].max(0)
    expected_probs, actual_probs = (
        np.exp(expected[0] - max_log_prob),
        np.exp(actual[0] - max_log_prob),
    )
    integrand = expected_probs[..., None] * expected[1]
    difference = np.abs(integrand - actual_probs[..., None] * actual[1]).sum()
    integrand_error = difference / max(np.abs(integrand).sum(), _MIN_GRADIENT_SUM)
    return float(np.max([np.abs(expected_probs - actual_probs).max(), integrand_error]))
