"""Runs the float32 retry of `CudaBackend` on the CPU."""

import pytest
import torch

from askwhy_server.inference.backends import mixed_precision
from askwhy_server.inference.backends.cuda_backend import CudaBackend
from askwhy_server.inference.backends.devices import CPU
from askwhy_server.inference.network import compute_gradients
from askwhy_server.loading.backend_validation import compute_relative_error
from tests.inference.backends import cases


def test_only_the_overflowing_row_is_retried_in_float32():
    cases.assert_overflow_is_retried_in_float32(CPU)


@pytest.mark.parametrize("family", ["distilbert", "blip", "llama", "t5"])
def test_float32_retry_preserves_shared_inputs(family, tiny_model, monkeypatch):
    def overflow_first_row(network, batch):
        log_probs, gradients = compute_gradients(network, batch)
        gradients[0] = torch.inf
        return log_probs, gradients

    monkeypatch.setattr(mixed_precision, "compute_half_gradients", overflow_first_row)
    eager_backend, calls = cases.record_eager_calls(tiny_model(family))
    backend = CudaBackend(eager_backend, use_float16=True)
    assert compute_relative_error(backend, cases.select_gradient_calls(calls)[:1]) < 1e-3
    assert backend.retried_row_count == 1
