import json
from pathlib import Path

import pytest
from PIL import Image

from askwhy_server.datasets import read_dataset
from askwhy_server.datasets.clevr import read_clevr_questions
from askwhy_server.reference_models.dmn.scenes.writer import SplitConfig, write_split


def read_files(directory):
    paths = filter(Path.is_file, directory.rglob("*"))
    return {path.relative_to(directory): path.read_bytes() for path in paths}


def test_command_writes_readable_dataset_with_requested_count(cli, tmp_path):
    options = ("--split", "val", "--per-scene", 4, "--scale", 2, "--json")
    report = json.loads(cli("scenes", "--out", tmp_path / "new", "--count", 10, *options).out)
    assert (report["num_questions"], report["num_scenes"]) == (10, 3)
    dataset = read_dataset(Path(report["questions_file"]))
    assert [example.id for example in dataset.examples] == list("0123456789")
    assert dataset.problems == []
    assert dataset.examples[-1].image == tmp_path / "new/images/val/CLEVR_val_000002.png"
    assert Image.open(dataset.examples[0].image).size == (288, 192)


def test_seed_determines_generated_files(cli, tmp_path):
    for name, seed in (("a", 7), ("b", 7), ("c", -7)):
        assert cli("scenes", "--out", tmp_path / name, "--count", 30, "--seed", seed).status == 0
    first, repeated, reseeded = (read_files(tmp_path / name) for name in "abc")
    assert first == repeated
    assert not set(first.values()) & set(reseeded.values())


def test_second_split_preserves_first_and_is_disjoint(cli, tmp_path):
    cli("scenes", "--out", tmp_path, "--count", 30)
    train = read_files(tmp_path)
    cli("scenes", "--out", tmp_path, "--count", 30, "--split", "val")
    both = read_files(tmp_path)
    assert train.items() < both.items()
    assert len(set(both.values())) == 2 * len(train) == 10


def test_existing_split_is_rejected_and_unmodified(cli, tmp_path):
    cli("scenes", "--out", tmp_path, "--count", 5)
    before = read_files(tmp_path)
    result = cli("scenes", "--out", tmp_path, "--count", 50, "--seed", 1)
    assert (result.status, read_files(tmp_path)) == (2, before)
    assert "already exists" in result.err


def test_interrupted_run_leaves_no_files(tmp_path):
    def raise_interrupt(question_count):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_split(tmp_path, SplitConfig(100), raise_interrupt)
    assert read_files(tmp_path) == {}
    assert write_split(tmp_path, SplitConfig(100)).num_scenes == 10


@pytest.mark.parametrize(
    ("option", "value"),
    [("count", 0), ("count", 10**9), ("per-scene", 101), ("scale", -1), ("zero-hop-weight", 0)],
)
def test_out_of_range_option_is_rejected_before_writing(option, value, cli, tmp_path):
    result = cli("scenes", "--out", tmp_path / "new", "--count", 5, f"--{option}", value)
    assert (result.status, (tmp_path / "new").exists()) == (2, False)
    assert f"'--{option}': {value} is not in the range 1<=x<=" in result.err


def test_regular_file_as_output_directory_is_rejected(cli, tmp_path):
    (tmp_path / "file").write_text("original")
    result = cli("scenes", "--out", tmp_path / "file", "--count", 5)
    assert (result.status, (tmp_path / "file").read_text()) == (2, "original")


def test_zero_hop_weight_scales_zero_hop_frequency(tmp_path):
    summary = write_split(tmp_path, SplitConfig(1080, per_scene=20, zero_hop_weight=4))
    families = [question.family for question in read_clevr_questions(summary.questions_file)]
    assert families.count("zero_hop") == pytest.approx(240, rel=0.1)
