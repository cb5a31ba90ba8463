"""Test inputs and assertions shared by the CPU and GPU backend tests."""

from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn

from askwhy_server.inference.backends.cuda_backend import CudaBackend
from askwhy_server.inference.backends.torch_backend import TorchBackend
from askwhy_server.inference.batch import Batch
from askwhy_server.inference.config import ModelSettings
from askwhy_server.inference.network import Network, compute_gradients
from askwhy_server.loading.backend_validation import record_probe_calls
from askwhy_server.loading.loader import load_adapter
from tests import tiny

QUESTIONS = ("Who?", tiny.QUESTION, "What does a ticket over the Orn river cost in mild weather?")
PASSAGES = ("Mara", tiny.PASSAGE, "The weather was mild. " * 150 + tiny.PASSAGE)


def list_test_cases(family):
    """Return pairs of a question and keyword arguments of `explain`, in order of input length."""
    if family == "blip":
        answers = ({}, {"answer": "red"}, {"answer": "the blue ball in the river"})
        arguments = [{"image": tiny.draw_image(), **answer} for answer in answers]
    else:
        arguments = [{"passage": passage} for passage in PASSAGES]
    return list(zip(QUESTIONS, arguments, strict=True))


def assert_explanations_close(actual, expected, score_tolerance):
    """`score_tolerance` bounds the relative L1 error of the word scores.

    The denominator has no floor, which would mask errors in a random network's small scores.
    """
    assert actual.answer == expected.answer
    assert actual.probability == pytest.approx(expected.probability, rel=1e-3)
    scores = np.array([word.score for word in actual.words])
    expected_scores = np.array([word.score for word in expected.words])
    assert np.abs(scores - expected_scores).sum() / np.abs(expected_scores).sum() < score_tolerance


def record_eager_calls(model_directory):
    """Return an eager CPU backend of the model, and its graph calls on the built-in probes."""
    adapter = load_adapter(model_directory, ModelSettings(max_answer_tokens=4))
    eager_backend = TorchBackend(adapter.load_network())
    return eager_backend, record_probe_calls("model", adapter, eager_backend)


def select_gradient_calls(calls):
    return [call for call in calls if call.graph is compute_gradients]


class QuadraticInputs(NamedTuple):
    values: torch.Tensor


class QuadraticNetwork(Network):
    """Computes log_prob = -sum((alphas * values / shared) ** 2) through a linear layer."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3, bias=False)
        self.layer.weight.data = torch.eye(3)

    def compute_log_probs(self, batch):
        scaled = self.layer(batch.alphas * batch.inputs.values).float() / batch.shared
        return -scaled.square().sum(1, keepdim=True)


class LstmWithDropout(Network):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(1, 2, num_layers=2, dropout=0.5, batch_first=True)

    def compute_log_probs(self, batch):
        assert not torch.backends.cudnn.enabled
        return self.lstm(batch.alphas[..., None])[0][:, -1]


def assert_overflow_is_retried_in_float32(device):
    eager_backend = TorchBackend(QuadraticNetwork(), device)
    backend = CudaBackend(eager_backend, use_float16=True)
    values = torch.tensor([[1001.3] * 3, [1e6] * 3, [2002.7] * 3])  # Row 1 overflows float16.
    batch = Batch(torch.ones_like(values), QuadraticInputs(values), None, torch.tensor(1e3))
    log_probs, gradients = backend.run(compute_gradients, batch)
    float32_log_probs, float32_gradients = eager_backend.run(compute_gradients, batch)
    assert backend.retried_row_count == 1
    np.testing.assert_allclose(gradients[:, 0].cpu(), -2 * (values / 1e3) ** 2, rtol=2e-3)
    assert (log_probs == float32_log_probs)[:, 0].tolist() == [False, True, False]
    assert (gradients == float32_gradients).all((1, 2)).tolist() == [False, True, False]


def assert_lstm_gradients_are_deterministic(device):
    backend = TorchBackend(LstmWithDropout(), device)
    batch = Batch(torch.ones(2, 3), None, None, None)
    gradients, repeated_gradients = (backend.run(compute_gradients, batch)[1] for _ in range(2))
    assert gradients.equal(repeated_gradients)
    assert torch.backends.cudnn.enabled
