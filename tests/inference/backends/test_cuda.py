"""Compares both backends on a real GPU with torch on the CPU. Run with `pytest -m cuda`."""

from dataclasses import replace

import pytest
import torch

from askwhy_server import local
from askwhy_server.inference.adapters.base import ImageInputs
from askwhy_server.inference.backends import onnx_backend
from askwhy_server.inference.backends.devices import get_torch_cuda_error
from askwhy_server.inference.config import ModelSettings
from askwhy_server.loading.loader import load_model
from tests.inference.backends import cases
from tests.loading import test_half_weights

pytestmark = pytest.mark.cuda
GPU = torch.device("cuda", 0)


def skip_on_error(cuda_error):
    return pytest.mark.skipif(cuda_error is not None, reason=cuda_error or "")


def assert_matches_cpu(gpu_client, cpu_client, family, score_tolerance):
    for question, arguments in cases.list_test_cases(family):
        expected = cpu_client.explain(question, steps=17, **arguments)
        actual = gpu_client.explain(question, steps=17, **arguments)
        cases.assert_explanations_close(actual, expected, score_tolerance)
        assert gpu_client.explain(question, **arguments).converged


@skip_on_error(get_torch_cuda_error(0))
class TestTorch:
    @pytest.mark.parametrize(
        "family", ["distilbert", "roberta", "longformer", "blip", "llama", "t5"]
    )
    @pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-3), ("auto", 0.02)])
    def test_scores_match_cpu(self, family, precision, tolerance, tiny_model, tiny_client):
        settings = {"device": "cuda", "precision": precision, "max_answer_tokens": 4}
        with local(tiny_model(family), **settings) as client:
            assert_matches_cpu(client, tiny_client(family), family, tolerance)

    @pytest.mark.parametrize("family", ["distilbert", "roberta"])
    def test_auto_precision_enables_float16_and_cuda_graphs(self, family, tiny_model):
        backend = load_model(tiny_model(family), ModelSettings()).backend
        assert (backend.runtime, len(backend.captured_graphs)) == ("torch cuda float16", 2)

    @pytest.mark.parametrize("model_type", ["llama", "gemma2", "t5"])
    def test_float16_weights_match_the_cpu(self, model_type, tmp_path):
        test_half_weights.save_bfloat16_model(tmp_path, model_type)
        runner = load_model(str(tmp_path), replace(test_half_weights.SETTINGS, device="cuda"))
        assert runner.backend.runtime == "torch cuda float16 weights"
        test_half_weights.assert_matches_float32(runner, tmp_path)

    def test_overflowing_row_is_retried_in_float32(self):
        cases.assert_overflow_is_retried_in_float32(GPU)

    def test_lstm_gradients_are_deterministic(self):
        cases.assert_lstm_gradients_are_deterministic(GPU)


@skip_on_error(onnx_backend.get_cuda_error(0))
class TestOnnxRuntime:
    @pytest.mark.parametrize("family", ["distilbert", "roberta", "blip"])
    def test_scores_match_cpu(self, family, onnx_export, tiny_client):
        settings = {"backend": "onnx", "device": "cuda", "max_answer_tokens": 4}
        with local(onnx_export(family), **settings) as client:
            assert client.describe().runtime == "onnx cuda float32"
            assert_matches_cpu(client, tiny_client(family), family, 1e-3)

    def test_image_encoding_stays_on_the_gpu(self, onnx_export):
        runner = load_model(str(onnx_export("blip")), ModelSettings(backend="onnx", device="cuda"))
        inputs = ImageInputs(torch.zeros(1, 3, 32, 32))
        encoding = runner.adapter.encode_context(runner.backend, inputs)
        assert [tensor.device for tensor in encoding] == [GPU, GPU]
