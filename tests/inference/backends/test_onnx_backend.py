import shutil
import sys

import onnxruntime
import pytest

from askwhy.errors import InvalidInput
from askwhy_server import local
from askwhy_server.inference import backends
from askwhy_server.inference.config import ModelSettings
from askwhy_server.loading.loader import load_model
from tests.inference.backends.cases import QUESTIONS, assert_explanations_close, list_test_cases
from tests.tiny import PASSAGE


def load_runner(source, backend="onnx", **settings):
    return load_model(str(source), ModelSettings(backend=backend, **settings))


def get_feature_scores(result):
    """Return the word and marker scores of an explanation or of one of its steps."""
    return [feature.score for feature in (*result.words, *result.markers)]


@pytest.mark.parametrize("family", ["distilbert", "roberta", "blip"])
def test_scores_match_torch(family, onnx_export, tiny_client):
    with local(onnx_export(family), backend="onnx", device="cpu", max_answer_tokens=4) as client:
        assert client.describe().runtime == "onnx cpu float32"
        for question, arguments in list_test_cases(family):
            expected = tiny_client(family).explain(question, steps=9, **arguments)
            actual = client.explain(question, steps=9, **arguments)
            assert actual.baseline_answer == expected.baseline_answer
            assert_explanations_close(actual, expected, score_tolerance=1e-3)


def test_neural_programmer_step_scores_match_torch_for_any_table_shape(onnx_export):
    medal_table = [["Nation", "Gold"], ["Norway", 16], ["Italy", 2], ["Japan", 3]]
    wide_table = [["Shop", *range(30), "Sales"], ["a", *[1] * 30, 5], ["b", *[1] * 30, 9]]
    test_cases = [
        ("Which nation, of all those in this table, won more than 2 gold medals?", medal_table),
        ("", medal_table),
        ("highest sales", wide_table),
        ("count", [["a"], ["b"]]),
    ]
    with (
        local("neural-programmer", device="cpu") as torch_client,
        local(onnx_export("neural-programmer"), backend="onnx", device="cpu") as onnx_client,
    ):
        for question, table in test_cases:
            expected, actual = (
                client.explain(question, table=table, steps=9, default_program=not question)
                for client in (torch_client, onnx_client)
            )
            assert (actual.answer, len(actual.steps)) == (expected.answer, 8)
            for pair in zip([actual, *actual.steps], [expected, *expected.steps], strict=True):
                scores, expected_scores = map(get_feature_scores, pair)
                assert scores == pytest.approx(expected_scores, abs=1e-4)


def test_padded_batch_matches_unbatched_predictions(onnx_export, tiny_client):
    with local(onnx_export("roberta"), backend="onnx", device="cpu") as client:
        predictions = client.predict_many(QUESTIONS, passage=PASSAGE)
    for question, actual in zip(QUESTIONS, predictions, strict=True):
        expected = tiny_client("roberta").predict(question, passage=PASSAGE)
        assert actual.answer == expected.answer
        assert actual.probability == pytest.approx(expected.probability, rel=1e-3)


def test_fingerprint_depends_on_the_backend_but_not_on_the_path(onnx_export, tiny_model, tmp_path):
    fingerprint = load_runner(onnx_export("distilbert")).fingerprint
    copy_directory = shutil.copytree(onnx_export("distilbert"), tmp_path / "copy")
    assert load_runner(copy_directory).fingerprint == fingerprint
    assert load_runner(tiny_model("distilbert"), backend="torch").fingerprint != fingerprint


def test_backend_mismatch_error_names_the_required_option(onnx_export, tiny_model):
    with pytest.raises(InvalidInput, match="add --backend onnx"):
        load_runner(onnx_export("distilbert"), backend="torch")
    for source in ("deepset/roberta-base-squad2", tiny_model("distilbert")):
        with pytest.raises(InvalidInput, match=r"not an export.*askwhy export"):
            load_runner(source)
    with pytest.raises(InvalidInput, match="exported graphs are float32"):
        load_runner(onnx_export("distilbert"), precision="float16")


def test_missing_onnx_extra_gives_a_one_line_error(onnx_export, monkeypatch, cli, tmp_path):
    model_options = ("--backend", "onnx", "--model", onnx_export("distilbert"))
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.delitem(sys.modules, f"{backends.__name__}.onnx_backend")
    monkeypatch.delattr(backends, "onnx_backend")
    for arguments in (
        ("explain", "Who?", "--passage", "Mara", *model_options),
        ("export", "--out", tmp_path / "out"),
    ):
        result = cli(*arguments)
        assert (result.status, result.err.count("\n")) == (2, 1)
        assert "onnxruntime is not installed; install askwhy with its onnx extra" in result.err


@pytest.mark.skipif(onnxruntime.get_device() != "CPU", reason="requires the CPU build")
class TestCpuOnlyBuild:
    def test_cuda_device_is_rejected(self, onnx_export):
        with pytest.raises(InvalidInput, match=r"cannot run on cuda: .*onnx-gpu"):
            load_runner(onnx_export("distilbert"), device="cuda")

    @pytest.mark.filterwarnings("ignore:Specified provider")
    def test_cuda_provider_that_fails_to_start_is_detected(self, onnx_export, monkeypatch):
        providers = ["CUDAExecutionProvider", "CPUExecutionProvider"]
        monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: providers)
        with pytest.raises(InvalidInput, match="cannot start its CUDA provider"):
            load_runner(onnx_export("distilbert"), device="cuda:0")
        assert load_runner(onnx_export("distilbert")).backend.runtime == "onnx cpu float32"
