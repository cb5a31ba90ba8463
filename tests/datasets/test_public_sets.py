import bz2
import gzip
import json
import lzma
import random
import subprocess
import sys

import pytest

from askwhy.errors import InvalidInput
from askwhy_server.datasets import read_dataset

PASSAGE = " Mara Voss built the Kell bridge\xa0in 1911.\n"


def write_file(path, content):
    data = (content if isinstance(content, str) else json.dumps(content)).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    codec = {".gz": gzip, ".bz2": bz2, ".xz": lzma}.get(path.suffix.lower())
    path.write_bytes(codec.compress(data) if codec else data)
    return path


def make_squad_document(*entries):
    return {
        "data": [{"paragraphs": [{"context": PASSAGE, "qas": [qa_entry]} for qa_entry in entries]}]
    }


def make_entry(question_id, question="Who built it? ", **overrides):
    return {"id": question_id, "question": question, "answers": [{"text": "Mara Voss"}]} | overrides


def test_squad_preserves_order_and_text_with_and_without_compression(tmp_path):
    document = make_squad_document(
        make_entry("b"), make_entry("a", answers=[], is_impossible=True), make_entry("c", " ")
    )
    dataset = read_dataset(write_file(tmp_path / "dev.json.gz", document))
    first, second = dataset.examples
    assert (first.id, first.question, first.answers) == ("b", "Who built it? ", ("Mara Voss",))
    assert (second.id, second.answers) == ("a", ())
    assert first.passage is second.passage
    assert first.load_context().passage == PASSAGE
    assert dataset.problems == ["question 3: question is empty"]
    assert dataset.metric.name == "f1"
    assert dataset == read_dataset(write_file(tmp_path / "dev.json", document))


def test_sample_matches_seeded_random_sample(tmp_path):
    dataset = read_dataset(
        write_file(
            tmp_path / "d.json",
            make_squad_document(*(make_entry(f"q{index}") for index in range(20))),
        )
    )
    assert dataset.sample(5, 7) == random.Random(7).sample(list(dataset.examples), 5)
    assert dataset.sample(20, 7) == dataset.sample(None, 7) == list(dataset.examples)


def test_addsent_variants_are_distinguished_from_other_hyphenated_ids(tmp_path):
    entries = (
        make_entry("a"),
        make_entry("a-adv"),
        make_entry("b-high-conf-turk0"),
        make_entry("a-2", "When?"),
    )
    dataset = read_dataset(write_file(tmp_path / "d.json", make_squad_document(*entries)))
    assert [example.variant_of for example in dataset.examples] == [None, "a", "b", None]


@pytest.mark.parametrize(
    ("questions_name", "annotations_name", "image_directory"),
    [
        ("v2_OpenEnded_{}_questions.json", "v2_{}_annotations.json.gz", "val2014"),
        ("v2_OpenEnded_{}_questions.JSON", "v2_{}_annotations.json", "Val2014"),
        ("V2_OPENENDED_{}_QUESTIONS.JSON.GZ", "v2_{}_Annotations.Json.xz", "IMAGES/val2014"),
        ("q/{}_questions.json.bz2", "ANNOTATIONS/{}_annotations.json.txt", "val2014"),
        (
            "Questions/OpenEnded_{}_questions.json",
            "Annotations/{}_annotations.json",
            "Images/mscoco/val2014",
        ),
    ],
)
def test_vqa_images_and_annotations_are_located(
    tmp_path, questions_name, annotations_name, image_directory
):
    question_records = [
        {"image_id": image_id, "question": "What is it?", "question_id": image_id * 10}
        for image_id in (7, 8)
    ]
    path = write_file(
        tmp_path / questions_name.format("mscoco_val2014"), {"questions": question_records}
    )
    with pytest.raises(InvalidInput, match="unpack COCO's val2014"):
        read_dataset(path)
    write_file(tmp_path / image_directory / "coco_val2014_000000000007.JPG", "pixels")
    unannotated_dataset = read_dataset(path)
    assert unannotated_dataset.examples[0].answers is None

    answer_records = [
        {"answer": "a cat", "answer_confidence": "yes", "answer_id": index} for index in range(10)
    ]
    annotations_document = {"annotations": [{"question_id": 70, "answers": answer_records}]}
    annotations_path = write_file(
        tmp_path / annotations_name.format("mscoco_val2014"), annotations_document
    )
    dataset = read_dataset(path)
    [example], [error] = dataset.examples, dataset.problems
    assert (example.id, example.answers, dataset.metric.name) == ("70", ("a cat",) * 10, "vqa")
    assert example.load_context().image == b"pixels"
    assert "COCO_val2014_000000000008.jpg" in error
    assert dataset.digest != unannotated_dataset.digest
    with pytest.raises(InvalidInput, match="pass the corresponding questions file"):
        read_dataset(annotations_path)


def test_daquar_lines_stay_aligned_after_missing_answer(tmp_path):
    first = write_file(tmp_path / "nyu_depth_images/image1.png", "pixels")
    second = write_file(tmp_path / "nyu_depth_images/Image2.JPG", "pixels")
    text = (
        "what is by the kettle in the image1 ?\ntea_pot, mug\n"
        "what is lost in the image1 ?\n"
        "how many owls are in this image2 ?\n2\n"
        "what is in the image3 ?\nfog\n"
    )
    dataset = read_dataset(write_file(tmp_path / "qa.txt", text))
    assert [(example.question, example.answers, example.image) for example in dataset.examples] == [
        ("what is by the kettle in the image?", ("tea pot, mug",), first),
        ("how many owls are in this image?", ("2",), second),
    ]
    assert [error.partition(":")[0] for error in dataset.problems] == ["line 3", "line 6"]
    assert dataset.metric.score("mug, tea pot", dataset.examples[0].answers) == 1


def test_truncated_file_error_names_file_and_cause(tmp_path):
    causes = {
        "d.gz": "corrupt gzip",
        "d.xz": "corrupt lzma",
        "d.bz2": "corrupt bz2",
        "d.zip": "unpack it",
    }
    for name, cause in (causes | {"d.json": "not valid JSON"}).items():
        path = write_file(tmp_path / name, make_squad_document(make_entry("a")))
        path.write_bytes(path.read_bytes()[:-12])
        with pytest.raises(InvalidInput, match=f"{name}.*{cause}"):
            read_dataset(path)


def test_paths_resolve_case_insensitively_unless_ambiguous(tmp_path):
    house_path = write_file(tmp_path / "Photos/House.JPG", "pixels")
    write_file(tmp_path / "Photos/Door.jpg", "pixels")
    write_file(tmp_path / "Photos/DOOR.jpg", "pixels")
    rows = "question,image,Correct answer\nWhat?,photos/house.jpg,a\nWhat?,photos/door.jpg,b\n"
    dataset = read_dataset(write_file(tmp_path / "q.csv", rows))
    assert dataset.examples[0].image.samefile(house_path)
    assert dataset.examples[0].answers == ("a",)
    if len(list(house_path.parent.iterdir())) == 3:  # The file system is case-sensitive.
        assert [error.partition(":")[0] for error in dataset.problems] == ["line 3"]


def test_import_does_not_load_torch_or_openpyxl():
    code = "import sys, askwhy_server.datasets; print({'torch', 'openpyxl'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
