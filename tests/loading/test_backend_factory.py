"""Runs the validation of float16 and CUDA graphs on the CPU, with fake graph capturers."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from askwhy.errors import InvalidInput
from askwhy_server.inference.backends import cuda_graphs, mixed_precision
from askwhy_server.inference.backends.devices import CPU
from askwhy_server.inference.backends.torch_backend import TorchBackend
from askwhy_server.inference.config import ModelSettings
from askwhy_server.inference.network import compute_gradients, get_export_name
from askwhy_server.loading import backend_factory
from askwhy_server.loading.backend_factory import BackendSelection, optimize_backend
from askwhy_server.loading.backend_validation import compute_relative_error
from askwhy_server.loading.loader import load_adapter
from tests.inference.backends.cases import record_eager_calls, select_gradient_calls


class FakeCapturer:
    """As with a CUDA graph, a replay takes no arguments and overwrites the same output buffers."""

    def __init__(self):
        self.replayed_shapes = []

    def capture_step(self, step):
        buffers = step()

        def replay_step():
            self.replayed_shapes.append(tuple(buffers[-1].shape))
            for buffer, output in zip(buffers, step(), strict=True):
                buffer.copy_(output)
            return buffers

        return replay_step


class StaleCapturer:
    """Each replay returns the outputs of the capture."""

    def capture_step(self, step):
        outputs = step()
        return lambda: outputs


class FailingCapturer:
    def capture_step(self, step):
        raise RuntimeError("operation not permitted when stream is capturing")


@pytest.fixture(autouse=True)
def reduce_bucket_count(monkeypatch):
    monkeypatch.setattr(cuda_graphs, "ROW_COUNTS", (2, 8))
    monkeypatch.setattr(cuda_graphs, "TOKEN_COUNTS", (64, 128))


@pytest.mark.parametrize("family", ["distilbert", "roberta", "bart"])
def test_bucket_padding_preserves_outputs(family, tiny_model):
    eager_backend, calls = record_eager_calls(tiny_model(family))
    backend = optimize_backend(family, eager_backend, calls, "float32", FakeCapturer())
    assert backend.runtime == "torch cpu float32"
    assert set(map(get_export_name, backend.captured_graphs)) == {"ends", "slopes"}
    assert compute_relative_error(backend, calls) < 1e-4


def test_batch_uses_the_smallest_bucket_that_fits_or_runs_eagerly(tiny_model):
    eager_backend, calls = record_eager_calls(tiny_model("distilbert"))
    capturer = FakeCapturer()
    backend = optimize_backend("model", eager_backend, calls, "float32", capturer)
    example_batch = select_gradient_calls(calls)[0].inputs
    expected_replays = {(1, 64): [(2, 1, 64)], (3, 65): [(8, 1, 128)], (9, 64): [], (2, 129): []}
    for shape, expected_shapes in expected_replays.items():
        capturer.replayed_shapes.clear()
        batch = cuda_graphs.pad_batch(example_batch, eager_backend.network.padding, shape)
        _, gradients = backend.run(compute_gradients, batch)
        assert gradients.shape == (shape[0], 1, shape[1])
        assert capturer.replayed_shapes == expected_shapes


def test_outputs_stay_valid_after_the_next_replay(tiny_model):
    eager_backend, calls = record_eager_calls(tiny_model("distilbert"))
    backend = optimize_backend("model", eager_backend, calls, "float32", FakeCapturer())
    graph, batch, expected = calls[0]
    outputs = backend.run(graph, batch)
    backend.run(graph, batch._replace(alphas=0 * batch.alphas))
    torch.testing.assert_close(outputs, expected)


def test_no_bucket_exceeds_the_maximum_sequence_length():
    assert cuda_graphs.list_bucket_shapes(100) == [(2, 64), (2, 100), (8, 64), (8, 100)]


@pytest.mark.parametrize("capturer", [StaleCapturer(), FailingCapturer()])
def test_cuda_graphs_are_disabled_on_wrong_outputs_or_capture_failure(capturer, tiny_model):
    eager_backend, calls = record_eager_calls(tiny_model("distilbert"))
    backend = optimize_backend("model", eager_backend, calls, "float32", capturer)
    assert not backend.captured_graphs
    assert compute_relative_error(backend, calls) == 0


def test_network_with_data_dependent_control_flow_is_never_captured(tiny_model):
    eager_backend, calls = record_eager_calls(tiny_model("longformer"))
    captured_steps = []
    capturer = SimpleNamespace(capture_step=captured_steps.append)
    backend = optimize_backend("model", eager_backend, calls, "float32", capturer)
    assert not backend.captured_graphs
    assert not captured_steps


@pytest.mark.parametrize("family", ["distilbert", "blip", "llama"])
def test_float16_is_enabled_within_tolerance_and_only_for_gradients(family, tiny_model):
    eager_backend, calls = record_eager_calls(tiny_model(family))
    backend = optimize_backend(family, eager_backend, calls, "auto", FakeCapturer())
    assert backend.runtime == "torch cpu float16"
    errors = [compute_relative_error(backend, [call]) for call in select_gradient_calls(calls)]
    assert 0 < np.mean(errors) < 0.01
    forward_graph_names = {"ends", "next_token", "log_prob"}
    forward_calls = [call for call in calls if get_export_name(call.graph) in forward_graph_names]
    assert compute_relative_error(backend, forward_calls) < 1e-4


def test_float16_overflow_falls_back_under_auto_and_raises_under_float16(tiny_model, monkeypatch):
    monkeypatch.setattr(mixed_precision, "LOSS_SCALE", 1e9)
    eager_backend, calls = record_eager_calls(tiny_model("blip"))
    backend = optimize_backend("model", eager_backend, calls, "auto", FailingCapturer())
    assert backend.runtime == "torch cpu float32"
    with pytest.raises(InvalidInput, match="fails in float16; use --precision float32"):
        optimize_backend("model", eager_backend, calls, "float16", FailingCapturer())


def test_float16_is_disabled_when_its_error_exceeds_the_tolerance(tiny_model, monkeypatch):
    compute_half_gradients = mixed_precision.compute_half_gradients

    def compute_biased_gradients(network, batch):
        log_probs, gradients = compute_half_gradients(network, batch)
        return log_probs, gradients * 1.05

    monkeypatch.setattr(mixed_precision, "compute_half_gradients", compute_biased_gradients)
    eager_backend, calls = record_eager_calls(tiny_model("blip"))
    backend = optimize_backend("model", eager_backend, calls, "auto", FailingCapturer())
    assert backend.runtime == "torch cpu float32"


def test_gpu_failure_falls_back_to_the_cpu_only_under_auto(tiny_model, monkeypatch):
    def create_cpu_only_backend(network, device=CPU, cpu_limits=None):
        if device != CPU:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return TorchBackend(network)

    monkeypatch.setattr(backend_factory, "TorchBackend", create_cpu_only_backend)
    adapter = load_adapter(tiny_model("distilbert"), ModelSettings())
    selection = BackendSelection(torch.device("cuda", 0), None)
    backend, reason = backend_factory.create_backend("model", adapter, ModelSettings(), selection)
    assert (backend.runtime, reason) == ("torch cpu float32", "CUDA out of memory")
    with pytest.raises(InvalidInput, match=r"fails on cuda:0 \(CUDA out of memory\)"):
        backend_factory.create_backend("model", adapter, ModelSettings(device="cuda"), selection)
