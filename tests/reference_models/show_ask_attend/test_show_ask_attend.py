import dataclasses
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from PIL import Image
from safetensors.torch import load_file
from torch import nn

from askwhy import InvalidInput
from askwhy.v1.model_pb2 import Query
from askwhy.v1.types_pb2 import Context
from askwhy_server import local
from askwhy_server.attribution.model_checks import run_model_checks
from askwhy_server.audit.evaluation import evaluate_examples
from askwhy_server.context import probes
from askwhy_server.datasets import read_dataset
from askwhy_server.inference.config import ModelSettings
from askwhy_server.loading.loader import load_model
from askwhy_server.reference_models.show_ask_attend.adapter import ShowAskAttendAdapter
from askwhy_server.reference_models.show_ask_attend.network import ModelConfig, ShowAskAttend
from askwhy_server.reference_models.show_ask_attend.training import PRESETS, ShowAskAttendTask
from askwhy_server.reference_models.training import train_network
from askwhy_server.storage.checkpoint import Checkpoint
from askwhy_server.training.task import TrainingJob
from benchmarks.reference_models.shapes import write_shapes
from benchmarks.speed.plain_show_ask_attend import CaptumReference
from benchmarks.speed.stock import IntegrationRule
from tests.reference_models.vision import tiny_resnet

QUESTION = "What color is the square?"
MODEL_CONFIG = ModelConfig(
    vocabulary_size=9,
    answer_count=5,
    channels=6,
    embedding_size=4,
    lstm_size=7,
    attention_size=3,
    glimpses=2,
    classifier_size=8,
    dropout=0,
    grid_dropout=0,
)


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    root = tmp_path_factory.mktemp("shapes")
    settings = replace(
        PRESETS["small"],
        backbone=tiny_resnet.save_resnet(root / "resnet"),
        stage_count=2,
        image_size=48,
        embedding_size=16,
        lstm_size=32,
        attention_size=32,
        classifier_size=64,
        dropout=0,
        batch_size=64,
        epochs=12,
        learning_rate=0.03,
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ASKWHY_CACHE", str(root / "cache"))
        yield SimpleNamespace(
            root=root,
            settings=settings,
            data=write_shapes(root / "train", 1200, seed=0, size=48, object_count=1),
            dev=write_shapes(root / "dev", 50, seed=1, size=48, object_count=1),
            image=root / "dev" / "0.png",
        )


def train_and_evaluate(workspace, out, data=None, start=None, on_step=lambda _: None, **overrides):
    job = TrainingJob(
        data or workspace.data,
        out,
        workspace.dev,
        initial_checkpoint=start and Checkpoint.open(start),
    )
    settings = replace(workspace.settings, **overrides)
    record = train_network("show-ask-attend", job, settings, "cpu", "float32", on_step)
    return record.history[-1]["dev"]["accuracy"]


@pytest.fixture(scope="module")
def trained_run(workspace):
    """A checkpoint whose backbone directory was deleted after training."""
    backbone = shutil.copytree(workspace.settings.backbone, workspace.root / "temporary-backbone")
    accuracy = train_and_evaluate(workspace, workspace.root / "model", backbone=str(backbone))
    shutil.rmtree(backbone)
    return SimpleNamespace(directory=workspace.root / "model", accuracy=accuracy)


@pytest.fixture(scope="module")
def client(trained_run):
    with local(str(trained_run.directory), device="cpu") as local_client:
        yield local_client


def test_logits_match_published_equations_with_padding():
    torch.manual_seed(0)
    network, grid = ShowAskAttend(MODEL_CONFIG), torch.randn(2, 2, 3, 6)
    ids = torch.tensor([[3, 0, 8, 1, 2], [4, 5, 0, 0, 0]])
    mask = torch.arange(5) < torch.tensor([[5], [2]])
    actual = network(ids, mask, grid)
    weights = network.encoder.lstm.state_dict()
    reference_lstm, attention = nn.LSTM(4, 7), network.attention
    reference_lstm.load_state_dict(weights | {"weight_ih_l0": weights["weight_ih_l0"][:, :-1]})
    for row in range(2):
        _, (_, (q,)) = reference_lstm(network.embedding(ids[row, mask[row]]).tanh())
        v = grid[row].reshape(6, 6)
        v = v / v.norm(dim=1, keepdim=True)
        scores = attention.scores((attention.of_image(v) + attention.of_question(q)).relu())
        glimpses = [(scores[:, [n]].softmax(0) * v).sum(0) for n in range(2)]
        torch.testing.assert_close(actual[row], network.classifier(torch.cat([*glimpses, q])))


def test_accuracy_requires_the_image(workspace, trained_run, tmp_path):
    assert trained_run.accuracy > 90
    assert train_and_evaluate(workspace, tmp_path, use_image=False, epochs=2) < 35
    with local(str(tmp_path), device="cpu") as question_only:
        other_image = workspace.image.with_name("1.png")
        expected = question_only.predict(QUESTION, image=workspace.image)
        assert question_only.predict(QUESTION, image=other_image) == expected


def test_checkpoint_reproduces_reported_dev_accuracy(workspace, trained_run, client):
    dataset = read_dataset(workspace.dev)
    evaluation = evaluate_examples(client, dataset, dataset.examples, lambda: None)
    assert evaluation.score == pytest.approx(trained_run.accuracy)


def test_scores_match_captum_on_unoptimized_forward_pass(workspace, trained_run, client):
    explanation = client.explain(QUESTION, image=workspace.image)
    reference = CaptumReference(ShowAskAttendAdapter(Checkpoint.open(trained_run.directory)), "cpu")
    captum = reference.explain(
        QUESTION, Context(image=workspace.image.read_bytes()), IntegrationRule(n_steps=200)
    )
    assert explanation.answer == captum.answer
    assert explanation.probability == pytest.approx(captum.probability, 1e-4)
    expected = captum.token_scores
    texts = [word.text for word in explanation.words]
    assert texts == ["What", "color", "is", "the", "square", "?"]
    actual = [word.score for word in explanation.words]
    assert np.abs(actual - np.r_[expected, 0]).sum() <= 0.02 * np.abs(expected).sum()


def test_unknown_words_score_zero_and_empty_question_is_answered(workspace, trained_run, client):
    explanation = client.explain("What color is Zoë's 🌉?", image=workspace.image)
    zero_score_words = [word.text for word in explanation.words if abs(word.score) < 1e-12]
    assert zero_score_words == ["Zoë's", "🌉", "?"]
    assert [word.text for word in explanation.words if word.unknown] == ["Zoë's", "🌉"]
    queries = [Query(question=text) for text in ("", "zebra")]
    model = load_model(str(trained_run.directory), ModelSettings(device="cpu"))
    empty, unknown = model.predict_sync(Context(image=workspace.image.read_bytes()), queries)
    assert (empty.answer, empty.probability) == (unknown.answer, pytest.approx(unknown.probability))
    assert client.predict("?", image=workspace.image).probability == pytest.approx(
        empty.probability
    )


def test_question_longer_than_published_23_tokens_is_not_truncated(workspace, client):
    explanation = client.explain("is the thing " * 60 + QUESTION, image=workspace.image)
    assert len(explanation.words) == 186
    assert explanation.words[-5].text == "color"
    assert abs(explanation.words[-5].score) > 1e-6


def test_given_answer_is_matched_after_normalization(workspace, client):
    explanation = client.explain(QUESTION, image=workspace.image, answer="The Cross.")
    assert (explanation.answer, explanation.probability < 0.1) == ("cross", True)
    with pytest.raises(InvalidInput, match="not among the 10 that"):
        client.explain(QUESTION, image=workspace.image, answer="zebra")


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [("metric", "new", "metric 'new' is unknown"), ("words", ["one"], "do not match shape")],
)
def test_inconsistent_checkpoint_config_is_rejected(trained_run, field, value, cause):
    checkpoint = Checkpoint.open(trained_run.directory)
    with pytest.raises(InvalidInput, match=f"is damaged .*{cause}"):
        ShowAskAttendAdapter(
            dataclasses.replace(checkpoint, config=checkpoint.config | {field: value})
        )


def list_failed_checks(client):
    checks = run_model_checks(client, *probes.create_example(client.describe().kinds[0]))
    return [check.name for check in checks if not check.passed]


def test_onnx_export_matches_torch_at_any_length_and_passes_model_checks(
    workspace, trained_run, client, tmp_path
):
    pytest.importorskip("onnxscript")
    from askwhy_server.loading.onnx_export.exporter import export_model

    export_model(str(trained_run.directory), tmp_path / "onnx")
    with local(str(tmp_path / "onnx"), backend="onnx", device="cpu") as exported:
        assert list_failed_checks(client) == list_failed_checks(exported) == []
        for question in ("color", QUESTION, "what shape is the red thing " * 9):
            expected, actual = (
                source.explain(question, image=workspace.image, steps=8)
                for source in (client, exported)
            )
            assert actual.answer == expected.answer
            scores = [word.score for word in expected.words]
            assert [word.score for word in actual.words] == pytest.approx(scores, abs=1e-4)


def test_interrupted_run_resumes_to_identical_weights(workspace, tmp_path):
    def raise_memory_error(record):
        if record.step == 3:
            raise MemoryError

    overrides = {"data": workspace.dev, "epochs": 2, "dropout": 0.3, "grid_dropout": 0.3}
    train_and_evaluate(workspace, tmp_path / "uninterrupted", **overrides)
    with pytest.raises(MemoryError):
        train_and_evaluate(workspace, tmp_path / "resumed", on_step=raise_memory_error, **overrides)
    train_and_evaluate(workspace, tmp_path / "resumed", **overrides)
    uninterrupted, resumed = (
        load_file(tmp_path / name / "weights.safetensors") for name in ("uninterrupted", "resumed")
    )
    torch.testing.assert_close(resumed, uninterrupted, atol=0, rtol=0)


def test_fine_tuning_uses_backbone_of_checkpoint(workspace, trained_run, tmp_path):
    overrides = {"backbone": "/nonexistent", "epochs": 1, "learning_rate": 1e-9}
    assert (
        train_and_evaluate(workspace, tmp_path, workspace.dev, trained_run.directory, **overrides)
        == trained_run.accuracy
    )


def write_vqa(directory, gold_answers):
    (directory / "train2014").mkdir()
    questions, annotations = [], []
    for index, answers in enumerate(gold_answers):
        name = directory / "train2014" / f"COCO_train2014_{index:012}.jpg"
        Image.new("L", (40, 30), 50 * index).save(name)
        questions.append({"image_id": index, "question": "How many?", "question_id": index})
        annotations.append(
            {"question_id": index, "answers": [{"answer": answer} for answer in answers]}
        )
    (directory / "v2_mscoco_train2014_annotations.json").write_text(
        json.dumps({"annotations": annotations})
    )
    path = directory / "v2_OpenEnded_mscoco_train2014_questions.json"
    path.write_text(json.dumps({"data_subtype": "train2014", "questions": questions}))
    return path


def test_vqa_loss_weights_answers_by_frequency(workspace, tmp_path):
    data = write_vqa(tmp_path, [["2"] * 5 + ["two"] + ["3"] * 3 + ["many"], list("bcdefghijk")])
    task = ShowAskAttendTask(
        TrainingJob(data, tmp_path, data, log=(messages := []).append),
        replace(workspace.settings, max_answers=2),
    )
    assert task.config.answers == ["2", "3"]
    assert "Training on 1 questions and scoring on 2. Left out: 1 with no answer" in messages[-1]
    batch = task.load_batch([0], 0, None)
    (log_probs,) = task.network.network(batch.ids, batch.mask, batch.grid).log_softmax(-1)
    torch.testing.assert_close(task(batch, 0)["loss"], -0.6 * log_probs[0] - 0.3 * log_probs[1])


@pytest.mark.parametrize(
    ("file", "truncation", "message"),
    [
        ("train2014/*1.jpg", None, "question 2: there is no image file '{}'"),
        ("train2014/*1.jpg", -20, "{}: image is truncated"),
        ("*annotations.json", -20, "in {.name}: not valid JSON"),
        ("*questions.json", -20, "{}: not valid JSON"),
        ("*annotations.json", None, "put VQA's annotations file beside it"),
    ],
)
def test_invalid_data_is_reported_before_training(
    workspace, tmp_path, cli, file, truncation, message
):
    data, out = write_vqa(tmp_path, [["2"] * 10] * 3), tmp_path / "out"
    (path,) = tmp_path.glob(file)
    path.write_bytes(path.read_bytes()[:truncation]) if truncation else path.unlink()
    backbone = ["--set", f"backbone={workspace.settings.backbone}", "--set", "stages=2"]
    result = cli("train", "show-ask-attend", data, "--out", out, *backbone)
    assert result.status == 2
    assert message.format(path) in result.err
    assert not list(out.glob("*.safetensors"))


def test_passage_data_is_rejected_with_hint_to_train_qanet(workspace, tmp_path):
    (data := tmp_path / "data.csv").write_text("question,passage,answer\nWho?,Mara did.,Mara\n")
    with pytest.raises(InvalidInput, match=r"has no image.*qanet"):
        train_and_evaluate(workspace, tmp_path / "out", data)
