from typing import NamedTuple

import pytest
import torch
from torch import nn

from askwhy_server.inference.backends.torch_backend import TorchBackend
from askwhy_server.inference.batch import Batch
from askwhy_server.inference.network import Network, compute_gradients
from askwhy_server.loading.backend_validation import GraphCall, compute_relative_error


class SequenceInputs(NamedTuple):
    embeddings: torch.Tensor


class LstmNetwork(Network):
    """The alphas affect the input and both initial states, and the result uses all LSTM outputs."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 5, num_layers=2, batch_first=True)

    def compute_log_probs(self, batch):
        inputs = batch.inputs.embeddings * batch.alphas[..., None]
        initial_state = batch.alphas.mean(1)[None, :, None].expand(2, -1, 5)
        outputs, (hidden, cell) = self.lstm(inputs, (initial_state, initial_state * initial_state))
        return (outputs.sum(1) + hidden[0] * cell[1] + cell[0]).sum(-1, keepdim=True)


@pytest.mark.filterwarnings("ignore")  # `export_model` suppresses the exporter's warnings too.
def test_exported_lstm_gradients_match_torch_at_any_length(tmp_path):
    pytest.importorskip("onnxscript")
    from askwhy_server.inference.backends.onnx_backend import OnnxBackend
    from askwhy_server.loading.onnx_export.graphs import GraphWriter
    from askwhy_server.loading.onnx_export.tracing import trace_graph

    torch.manual_seed(0)
    eager, calls = TorchBackend(LstmNetwork()), []
    for shape in ((2, 4), (3, 6), (1, 1), (5, 40)):
        batch = Batch(torch.rand(shape), SequenceInputs(torch.rand(*shape, 3)), None, None)
        calls.append(GraphCall(compute_gradients, batch, eager.run(compute_gradients, batch)))
    GraphWriter(tmp_path).write("slopes", trace_graph(eager.network, calls[:2]))
    assert compute_relative_error(OnnxBackend(tmp_path, ["slopes"], ""), calls) < 1e-4
