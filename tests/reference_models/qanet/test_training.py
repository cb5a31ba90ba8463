import gzip
import json
import logging

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from askwhy.errors import InvalidInput
from askwhy.v1.types_pb2 import Context
from askwhy_server import local
from askwhy_server.attribution.model_checks import run_model_checks
from askwhy_server.context.probes import ANSWERS_BY_QUESTION, PASSAGE
from askwhy_server.loading.onnx_export.exporter import export_model
from askwhy_server.reference_models.qanet.adapter import QANetAdapter
from askwhy_server.reference_models.qanet.optimizer import MuonAndAdamW
from askwhy_server.reference_models.qanet.training import QANetTask
from askwhy_server.reference_models.qanet.words import TRIGRAM_BUCKETS, Vocabulary
from askwhy_server.reference_models.training import resolve_settings, train_network
from askwhy_server.storage.checkpoint import Checkpoint
from askwhy_server.training.task import TrainingJob
from tests.reference_models.qanet.qanet_data import TINY_OVERRIDES, generate_paragraphs, write_squad

SETTINGS = resolve_settings("qanet", "small", TINY_OVERRIDES)
VECTORS = "built 1 2 0\nunseen 0 1 5\nin 3 0 1\n. . . 1 1 1\nlate 2 2 1\nwho -1 0 2\n"


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("qanet")
    data = write_squad(directory / "train.json", generate_paragraphs(50))
    dev = write_squad(directory / "dev.json", generate_paragraphs(8, seed=1))
    job = TrainingJob(data, directory / "out", dev)
    return job.output_directory, train_network("qanet", job, SETTINGS, "cpu")


@pytest.fixture
def create_task(tmp_path):
    def build_task(paragraphs=None, settings=SETTINGS, **overrides):
        data = write_squad(tmp_path / "data.json", paragraphs or generate_paragraphs(6))
        return QANetTask(TrainingJob(data, tmp_path / "out", data), replace(settings, **overrides))

    return build_task


def test_model_generalizes_to_unseen_names(trained_run):
    first, *_, last = trained_run[1].history
    assert last["training"]["loss"] < first["training"]["loss"] / 10
    assert last["dev"]["F1"] > 95  # Predicting only the answer type gives an F1 of 30.


def test_onnx_export_matches_torch_and_passes_model_checks(trained_run, tmp_path, monkeypatch):
    # pytest's log capture would enable torch's slow logging of every traced tensor.
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "handlers", [])
    export_model(str(trained_run[0]), tmp_path / "onnx")
    (example,) = generate_paragraphs(1, seed=2)
    question, passage = example["qas"][0]["question"], example["context"]
    with (
        local(str(trained_run[0])) as torch_client,
        local(str(tmp_path / "onnx"), backend="onnx") as onnx_client,
    ):
        for query, text in ((question, passage), ("Who", "Orn"), (question, passage * 20)):
            expected, actual = (
                client.explain(query, passage=text, steps=4)
                for client in (torch_client, onnx_client)
            )
            assert actual.answer == expected.answer
            scores = [word.score for word in expected.words]
            assert [word.score for word in actual.words] == pytest.approx(scores, abs=1e-3)
        assert all(
            check.passed
            for check in run_model_checks(
                onnx_client, Context(passage=PASSAGE), [*ANSWERS_BY_QUESTION]
            )
        )


def test_interrupted_run_resumes_to_identical_weights(tmp_path):
    data = write_squad(tmp_path / "data.json", generate_paragraphs(8))
    settings = replace(SETTINGS, short_epochs=1)

    def raise_interrupt(record):
        if record.step == 5:
            raise KeyboardInterrupt

    job = TrainingJob(data, tmp_path / "stopped")
    with pytest.raises(KeyboardInterrupt):
        train_network("qanet", job, settings, "cpu", on_step=raise_interrupt)
    messages = []
    for name in ("stopped", "uninterrupted"):
        train_network(
            "qanet", TrainingJob(data, tmp_path / name, log=messages.append), settings, "cpu"
        )
    assert "Resuming at step 4" in messages
    stopped, uninterrupted = (
        tmp_path / name / "weights.safetensors" for name in ("stopped", "uninterrupted")
    )
    assert stopped.read_bytes() == uninterrupted.read_bytes()


def test_padded_batch_loss_equals_mean_of_unbatched_losses(create_task):
    task = create_task().eval()
    for head in task.network.heads:
        torch.nn.init.normal_(head.weight)
    keys = np.concatenate(task.sample_batches(0, np.random.default_rng(0)))[::5]
    losses = [task(task.load_batch([key], 0, None), 0)["loss"].item() for key in keys]
    assert task(task.load_batch(keys, 0, None), 0)["loss"].item() == pytest.approx(
        np.mean(losses), 1e-4
    )


@pytest.mark.parametrize("short_epochs", [0, 1])
def test_epoch_contains_each_answer_once_for_long_passages(create_task, short_epochs):
    paragraphs = generate_paragraphs(3)
    paragraphs[0]["context"] = "Rain fell, " * 300 + paragraphs[0]["context"]
    for question in paragraphs[0]["qas"]:
        question["answers"][0]["answer_start"] += 3300
    task, answers = create_task(paragraphs, short_epochs=short_epochs, negative_fraction=0), []
    for keys in task.sample_batches(0, np.random.default_rng(0)):
        batch = task.load_batch(keys, 0, None)
        assert batch.passages.shape[1] <= 408
        for passage, (first, last) in zip(batch.passage_indices, batch.spans, strict=True):
            answer_bytes = batch.words[1][batch.passages[passage, first : last + 1]]
            answers.append(answer_bytes.numpy().tobytes().rstrip(b"\0").decode())
    assert sorted(answers) == sorted(
        qa["answers"][0]["text"] for paragraph in paragraphs for qa in paragraph["qas"]
    )


def test_published_preset_has_finite_gradients(create_task):
    task = create_task(settings=resolve_settings("qanet", "published", []))
    assert len(task.network.model_encoder.sublayers) == 7 * 4
    optimizer = task.create_optimizer()
    batch = task.load_batch(task.sample_batches(0, np.random.default_rng(0))[0][:2], 0, None)
    task(batch, 0)["loss"].backward()
    optimizer.step()
    assert all(weight.grad.isfinite().all() for weight in task.parameters())
    assert (task.compute_lr_multiplier(999), task.compute_lr_multiplier(50_000)) == (1, 1)


def test_muon_step_matches_torch_muon():
    torch.manual_seed(0)
    actual, expected = (torch.nn.Parameter(torch.ones(24, 12)) for _ in range(2))
    optimizers = (
        MuonAndAdamW([actual], [torch.nn.Parameter(torch.ones(1))], 0.1, 0.1),
        torch.optim.Muon([expected], 0.1, 0.1, adjust_lr_fn="match_rms_adamw"),
    )
    for gradient in torch.randn(3, 24, 12):
        actual.grad, expected.grad = gradient.clone(), gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert torch.allclose(actual, expected, atol=0.01)


@pytest.mark.parametrize("offset", [1, 10**6, -3, "x"])
def test_invalid_answer_offset_is_reported_before_training(create_task, offset):
    paragraphs = generate_paragraphs(2)
    paragraphs[1]["qas"][0] |= {"id": "q7"}
    paragraphs[1]["qas"][0]["answers"][0]["answer_start"] = offset
    with pytest.raises(InvalidInput, match=r"data.json: question 'q7': .* at its answer_start"):
        create_task(paragraphs)


def test_truncated_data_file_is_reported_before_training(cli, tmp_path):
    data = write_squad(tmp_path / "data.json", generate_paragraphs(2))
    data.write_bytes(data.read_bytes()[:-40])
    result = cli("train", "qanet", data, "--out", tmp_path / "out")
    assert result.status == 2
    assert "data.json: not valid JSON" in result.err


def test_user_data_may_omit_offsets_and_have_unanswerable_questions(tmp_path):
    rows = [
        {"question": "Which river?", "passage": "Ornate boats sail the Orn.", "answers": ["Orn"]},
        {"question": "Which sea?", "passage": "Ornate boats sail the Orn.", "answers": []},
    ]
    data = tmp_path / "user.jsonl"
    data.write_text("\n".join(map(json.dumps, rows)))
    task = QANetTask(TrainingJob(data, tmp_path / "out", data), SETTINGS)
    (keys,) = task.sample_batches(0, np.random.default_rng(0))
    assert task.load_batch(keys, 0, None).spans.tolist() == [[5, 5], [0, 0]]
    assert task.config.may_abstain
    data.write_text(json.dumps(rows[0] | {"answers": ["Kell"]}))
    with pytest.raises(InvalidInput, match="its answer 'Kell' is not in the passage"):
        QANetTask(TrainingJob(data, tmp_path / "out", data), SETTINGS)


def test_question_with_long_trailing_whitespace_is_accepted(create_task):
    paragraphs = generate_paragraphs(2)
    paragraphs[0]["qas"][0]["question"] += " " * 25_000
    assert create_task(paragraphs).step_count == 3


@pytest.mark.parametrize("header", ["", "6 3\n"])
def test_vocabulary_keeps_training_words_and_leading_unseen_words(create_task, tmp_path, header):
    file = tmp_path / "vectors.txt.gz"
    file.write_bytes(gzip.compress((header + VECTORS).encode()))
    task = create_task(vectors_path=file, unseen_words=3)
    assert task.config.words == ["built", "in", "who", "unseen"]
    centered = torch.tensor([3, 0, 1]) - torch.tensor([0.75, 0.75, 2])
    expected = centered / centered.square().mean().sqrt()
    assert torch.allclose(task.network.embedding.vectors[2].float(), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("v.txt", VECTORS[:-3].encode(), "line 6 is not a word and 3 numbers"),
        ("v.txt", b"built 1 nan 0\n", "line 1 is not a word and 3 numbers"),
        ("v.gz", gzip.compress(VECTORS.encode(), mtime=0)[:-12], "v.gz: it is truncated"),
        ("v.txt", "橋 1 2\n".encode(), "has no word of the training data"),
    ],
    ids=["truncated line", "nan", "truncated archive", "other language"],
)
def test_invalid_vector_file_error_names_the_cause(create_task, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InvalidInput, match=message):
        create_task(vectors_path=tmp_path / name)


def test_head_count_must_divide_hidden_size():
    with pytest.raises(InvalidInput, match="multiple of heads"):
        resolve_settings("qanet", "small", ["heads=5"])


def test_fine_tuning_keeps_vocabulary_and_weights(trained_run, tmp_path):
    data, start = (
        write_squad(tmp_path / "data.json", generate_paragraphs(4, seed=3)),
        Checkpoint.open(trained_run[0]),
    )
    settings = resolve_settings("qanet", "small", ["epochs=1", "short_epochs=0", "rate=0.0001"])
    record = train_network(
        "qanet", TrainingJob(data, tmp_path / "out", initial_checkpoint=start), settings, "cpu"
    )
    assert QANetAdapter(Checkpoint.open(tmp_path / "out")).config == QANetAdapter(start).config
    assert record.history[-1]["dev"]["F1"] > 80


def test_trigram_hash_collisions_keep_attention_output_bounded(create_task):
    task = create_task().eval()
    network, vocabulary = task.network, Vocabulary(task.config.words)

    def encode_text(words):
        fields = (torch.from_numpy(field)[None] for field in vocabulary.encode(words))
        return network.encode(network.embedding(*fields), None)

    question = encode_text([">"])
    assert (
        question.keys[0, 0, :TRIGRAM_BUCKETS] @ encode_text(["."]).keys[0, 0, :TRIGRAM_BUCKETS]
    ) < -0.49
    assert network.attention(encode_text(["."] * 8), question).abs().max() < 100
