"""Serving the bundled Dynamic Modular Network, and training new ones."""

import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from askwhy import InvalidInput
from askwhy.formatting import get_warnings
from askwhy.requests import make_context
from askwhy_server import local
from askwhy_server.attribution.model_checks import run_model_checks
from askwhy_server.audit.evaluation import evaluate_examples
from askwhy_server.context import probes
from askwhy_server.context.kinds import parse_context
from askwhy_server.datasets import read_dataset
from askwhy_server.reference_models import get_bundled_directory
from askwhy_server.reference_models.dmn.adapter import create_adapter
from askwhy_server.reference_models.dmn.dataset import read_samples
from askwhy_server.reference_models.dmn.layouts import decode_layout, encode_layout
from askwhy_server.reference_models.dmn.scenes.writer import SplitConfig, write_split
from askwhy_server.reference_models.dmn.training import PRESETS, ModularTask
from askwhy_server.reference_models.training import resolve_settings, train_network
from askwhy_server.storage.checkpoint import Checkpoint
from askwhy_server.training.task import TrainingJob
from askwhy_server.training.weights import read_weights
from tests.reference_models.vision import tiny_resnet

IMAGE = Path(__file__).parents[3] / "examples" / "scene.png"
QUESTION = "What color is the sphere left of the purple cube?"
TINY_CONFIG = replace(
    PRESETS["small"], word_width=8, lstm_width=16, module_width=8, batch=16, steps=4, reinforce=0.5
)
RESUME_CONFIG = replace(TINY_CONFIG, steps=16, reinforce=0.25, dropout=0.1)


@pytest.fixture(scope="module", autouse=True)
def isolated_feature_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ASKWHY_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module")
def data_file(tmp_path_factory):
    config = SplitConfig(200, seed=5, split="val")
    return write_split(tmp_path_factory.mktemp("scenes"), config).questions_file


@pytest.fixture
def job(data_file, tmp_path):
    """A job that trains and evaluates on `data_file`."""
    return TrainingJob(data_file, tmp_path, data_file)


@pytest.fixture(scope="module")
def client():
    with local(model="dmn") as local_client:
        yield local_client


@pytest.fixture(scope="module")
def uninterrupted_weights(data_file, tmp_path_factory):
    directory = tmp_path_factory.mktemp("uninterrupted")
    train_network("dmn", TrainingJob(data_file, directory), RESUME_CONFIG, "cpu")
    return read_weights(Checkpoint.open(directory))


@pytest.fixture
def bundled_checkpoint():
    return Checkpoint.open(get_bundled_directory("dmn"))


def measure_accuracy(client, data_file):
    dataset = read_dataset(data_file)
    return evaluate_examples(client, dataset, dataset.examples, lambda: None).score


def get_word_scores(explanation):
    return np.array([word.score for word in explanation.words])


def assert_scores_match(explanation, reference):
    actual, expected = get_word_scores(explanation), get_word_scores(reference)
    assert np.abs(actual - expected).sum() <= 0.02 * max(np.abs(expected).sum(), 0.01)


def test_bundled_model_is_accurate_on_unseen_scenes_without_programs(client, data_file):
    document = json.loads(data_file.read_text())
    for record in document["questions"]:
        del record["program"]
    (stripped_file := data_file.with_name("stripped.json")).write_text(json.dumps(document))
    assert measure_accuracy(client, stripped_file) >= 95
    assert sum(path.stat().st_size for path in get_bundled_directory("dmn").iterdir()) < 8e6


def test_trace_reports_inputs_word_attention_and_map_of_each_module(client):
    explanation = client.explain(QUESTION, image=IMAGE)
    assert explanation.answer == "yellow"
    tree = [(step.value, list(step.inputs)) for step in explanation.steps]
    assert tree == [("find", []), ("relocate", [0]), ("filter", [1]), ("describe", [2])]
    words = np.array([word.text for word in explanation.words])
    find_step, relocate_step, filter_step, describe_step = explanation.steps
    assert {"purple", "cube"} <= set(words[np.array(find_step.attention) > 0.5])
    assert words[np.argmax(relocate_step.attention)] == "left"
    assert not describe_step.HasField("map")
    for step, object_center in ((find_step, (206, 46)), (filter_step, (54, 82))):
        assert (step.map.height, step.map.width) == (8, 12)
        peak_position = np.add(divmod(np.argmax(step.map.values), 12), 0.5)[::-1] * 48
        assert np.abs(peak_position - object_center).max() < 48


def test_scores_satisfy_completeness_for_answer_and_layout_choices(client):
    explanation = client.explain(QUESTION, image=IMAGE, tolerance=0.005)
    reference = client.explain(QUESTION, image=IMAGE, steps=640)
    pairs = zip([explanation, *explanation.steps], [reference, *reference.steps], strict=True)
    for actual, expected in pairs:
        difference = expected.probability - expected.baseline_probability
        assert get_word_scores(expected).sum() == pytest.approx(difference, abs=1e-3)
        assert_scores_match(actual, expected)


@pytest.mark.parametrize(
    "question",
    [
        "What is the material of the other tiny thing that has the same shape as the blue shiny "
        "object?",
        "What is the shape of the large thing that is behind the small matte cylinder that is "
        "behind the small red block?",
    ],
)
def test_layout_choice_that_saturates_near_alpha_zero_meets_tolerance(client, question):
    explanation = client.explain(question, image=IMAGE)
    reference = client.explain(question, image=IMAGE, steps=640)
    assert explanation.converged
    for actual, expected in zip(explanation.steps, reference.steps, strict=True):
        assert_scores_match(actual, expected)


def test_model_checks_pass_for_bundled_model(client, bundled_checkpoint):
    checks = run_model_checks(
        client, *probes.create_example(create_adapter(bundled_checkpoint).kinds[0])
    )
    assert [check.name for check in checks if not check.passed] == []


def test_concurrent_requests_may_have_different_layout_lengths(client):
    questions = ["How many cubes are there?", QUESTION, "Are there more cubes than spheres?"] * 2
    with ThreadPoolExecutor(6) as pool:
        explanations = list(pool.map(partial(client.explain, image=IMAGE, steps=9), questions))
    assert [len(explanation.steps) for explanation in explanations] == [2, 4, 3] * 2
    expected = client.explain(QUESTION, image=IMAGE).probability
    assert explanations[1].probability == pytest.approx(expected, abs=1e-5)


def test_explicit_answer_is_scored_with_predicted_layout(client):
    predicted = client.explain(QUESTION, image=IMAGE)
    explicit = client.explain(QUESTION, image=IMAGE, answer="Two")
    assert explicit.answer == "2"
    assert explicit.probability < 0.01
    assert [step.value for step in explicit.steps] == [step.value for step in predicted.steps]
    with pytest.raises(InvalidInput, match="not among the 28"):
        client.explain(QUESTION, image=IMAGE, answer="a giraffe")


def test_out_of_vocabulary_words_are_flagged_and_score_zero(client):
    explanation = client.explain("How many 🌉 Kellbrücke cubes?", image=IMAGE)
    assert get_word_scores(explanation)[2:4] == pytest.approx([0, 0])
    assert [word.unknown for word in explanation.words] == [False, False, True, True, False, False]
    assert (
        get_warnings(explanation)[0]
        == "Unknown to the model, and read as blank: '🌉', 'Kellbrücke'."
    )
    assert get_warnings(client.explain("How many \x1b cubes?", image=IMAGE))[0].isprintable()
    assert get_warnings(client.explain(QUESTION.replace("color", "colour"), image=IMAGE)) == []


def test_british_spellings_map_to_us_spellings(client):
    questions = [QUESTION.replace("color", "colour"), "How many grey things are there?"]
    predictions = client.predict_many(questions, image=IMAGE)
    assert [prediction.answer for prediction in predictions] == ["yellow", "0"]


@pytest.mark.parametrize("size", [(1, 1), (3000, 7), (144, 96)])
def test_predict_accepts_any_image_size(client, tmp_path, size):
    Image.new("RGB", size, (24, 24, 28)).save(tmp_path / "empty.png")
    assert client.predict("Is there a red cube?", image=tmp_path / "empty.png").answer == "no"


@pytest.mark.parametrize(
    "target",
    [[], [0], [28, 1, 8], [-1, 1, 8], [0, 1], [0, 8], [0, 1, 0, 8], [0, 1, 14], [0, 1, -1]],
)
def test_build_gradient_row_rejects_invalid_target(bundled_checkpoint, target):
    adapter = create_adapter(bundled_checkpoint)
    image = adapter.preprocess_context(parse_context(make_context(image=IMAGE)))
    query = adapter.tokenize_question(QUESTION, image)
    query.build_gradient_row([0, *encode_layout(("find", "count"))])
    with pytest.raises(InvalidInput, match="target does not fit"):
        query.build_gradient_row(target)
    with pytest.raises(InvalidInput, match="target does not fit"):
        query.build_gradient_row([0, *encode_layout(("find", *["filter"] * 11, "count"))])


@pytest.mark.parametrize(
    ("overrides", "expected_layout"),
    [
        ({"reinforce": 1}, None),
        ({"attention": False}, None),
        ({"parser": True}, ["find", "relocate", "filter", "describe"]),
        ({"question_only": True}, []),
    ],
)
def test_served_accuracy_of_each_variant_matches_dev_accuracy(
    job, tmp_path, overrides, expected_layout
):
    record = train_network("dmn", job, replace(TINY_CONFIG, **overrides))
    with local(model=str(tmp_path)) as client:
        accuracy = measure_accuracy(client, job.data_path)
        steps = client.explain(QUESTION, image=IMAGE).steps
    assert accuracy == pytest.approx(record.history[-1]["dev"]["accuracy"], abs=0.6)
    assert expected_layout is None or [step.value for step in steps] == expected_layout
    if "parser" in overrides:
        assert {step.probability for step in steps} == {1}


@pytest.mark.parametrize("stop_step", [2, 9, 14], ids=["curriculum", "cloning", "reinforce"])
def test_resumed_run_matches_uninterrupted_run(
    data_file, uninterrupted_weights, tmp_path, stop_step
):
    def interrupt_at_stop_step(record):
        if record.step == stop_step:
            signal.raise_signal(signal.SIGINT)

    job = TrainingJob(data_file, tmp_path)
    record = train_network("dmn", job, RESUME_CONFIG, "cpu", on_step=interrupt_at_stop_step)
    assert record.step == stop_step
    assert train_network("dmn", job, RESUME_CONFIG, "cpu").is_finished
    weights = read_weights(Checkpoint.open(tmp_path))
    torch.testing.assert_close(weights, uninterrupted_weights, rtol=0, atol=0)


def fit_batch(task, step_count, indices):
    """Train on the samples at `indices`. Return their greedy layouts and the last answer loss."""
    optimizer, batch = (
        task.create_optimizer(),
        task.load_batch(indices, 0, np.random.default_rng(0)),
    )
    for step in range(step_count):
        optimizer.zero_grad()
        (losses := task(batch, step))["loss"].backward()
        optimizer.step()
    module_ids = task.network.decoder.generate_layouts(task.network.encoder(batch.ids, batch.mask))
    return [decode_layout(row) for row in module_ids.tolist()], losses["answer"].item()


def test_cloning_fits_expert_layouts_and_answers(job):
    torch.manual_seed(0)
    settings = replace(TINY_CONFIG, steps=100, reinforce=0, rate=0.02, curriculum_steps=0)
    layouts, answer_loss = fit_batch(ModularTask(job, settings), 100, range(8))
    assert layouts == [sample.expert_layout for sample in read_samples(job.data_path)[0][:8]]
    assert answer_loss < 0.1


def test_reinforce_replaces_terminal_module_of_wrong_answer_type(job):
    torch.manual_seed(0)
    task = ModularTask(job, replace(TINY_CONFIG, steps=40, reinforce=1, rate=0.01, max_modules=3))
    samples = read_samples(job.data_path)[0]
    indices = [index for index, sample in enumerate(samples) if sample.answers[0].isdecimal()][:8]
    task.network.decoder.choice.bias.data[encode_layout(("exist",))] += 3
    assert {layout[-1] for layout in fit_batch(task, 1, indices)[0]} == {"exist"}
    layouts, _ = fit_batch(task, 40, indices * 4)
    assert {layout[-1] for layout in layouts} <= {"count", "describe"}
    assert task.baseline > 0.5


def test_curriculum_increases_layout_length_then_covers_all_samples(job):
    task = ModularTask(job, replace(TINY_CONFIG, steps=400, curriculum_steps=100))
    lengths = np.array([len(sample.expert_layout) for sample in read_samples(job.data_path)[0]])
    epochs = [task.sample_batches(epoch, np.random.default_rng(0)) for epoch in range(3)]
    assert [len(batches) for batches in epochs] == [35, 65, 13]
    assert [lengths[np.concatenate(batches)].max() for batches in epochs] == [2, 4, 8]
    assert sorted(np.concatenate(epochs[2])) == list(range(200))


def test_expert_layout_longer_than_max_modules_is_rejected(job):
    with pytest.raises(InvalidInput, match="--set max_modules=8"):
        ModularTask(job, replace(TINY_CONFIG, max_modules=4))


def test_fine_tuning_bundled_weights_preserves_accuracy(job, bundled_checkpoint):
    fine_tuning_job = replace(job, initial_checkpoint=bundled_checkpoint)
    record = train_network("dmn", fine_tuning_job, replace(TINY_CONFIG, reinforce=1))
    assert record.history[-1]["dev"]["accuracy"] >= 95


@pytest.mark.parametrize("override", ["parser=true", "attention=false", "question_only=true"])
def test_ablation_of_trained_checkpoint_is_rejected(job, bundled_checkpoint, override):
    settings = resolve_settings("dmn", "small", [override])
    with pytest.raises(InvalidInput, match=f"--set {override.partition('=')[0]} cannot change"):
        ModularTask(replace(job, initial_checkpoint=bundled_checkpoint), settings)


def test_image_size_below_two_cells_is_rejected():
    with pytest.raises(InvalidInput, match=r">= 24 - at `image_width`"):
        resolve_settings("dmn", "small", ["image_width=8"])


@pytest.mark.parametrize(("preset", "hidden_size"), [("published", 512), ("published-vqa", 1000)])
def test_published_preset_computes_finite_loss(job, tmp_path, preset, hidden_size):
    backbone = tiny_resnet.save_resnet(tmp_path / "resnet")
    settings = replace(
        PRESETS[preset], image_width=48, image_height=32, backbone=backbone, stages=2
    )
    task = ModularTask(job, settings)
    assert task.network.decoder.lstm.hidden_size == hidden_size
    batch = task.load_batch(range(2), 0, np.random.default_rng(0))
    assert all(task(batch, step)["loss"].isfinite() for step in (0, settings.steps - 1))


def test_vqa_style_training_stores_frozen_backbone_in_checkpoint(data_file, tmp_path):
    records = [
        {"question": question, "image": str(image), "answers": [*answers, "a lamp"]}
        for question, image, answers, *_ in read_samples(data_file)[0]
    ]
    vqa_file = tmp_path / "vqa.jsonl"
    vqa_file.write_text("".join(json.dumps(record) + "\n" for record in records))
    backbone = tiny_resnet.save_resnet(tmp_path / "resnet")
    overrides = {"lstm_layers": 2, "dropout": 0.5, "image_width": 48, "image_height": 32}
    settings = replace(TINY_CONFIG, backbone=backbone, stages=2, **overrides)
    record = train_network("dmn", TrainingJob(vqa_file, tmp_path / "out"), settings)
    assert {"accuracy", "layout", "yes_no", "other"} <= set(record.history[-1]["dev"])
    shutil.rmtree(backbone)
    with local(model=str(tmp_path / "out")) as client:
        attention_map = client.explain(QUESTION, image=IMAGE, answer="lamp").steps[0].map
    assert (attention_map.height, attention_map.width) == (4, 6)
