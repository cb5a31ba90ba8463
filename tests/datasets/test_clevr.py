import codecs
import gzip
import json

import pytest

from askwhy.errors import InvalidInput
from askwhy_server.datasets import read_dataset
from askwhy_server.datasets.clevr import ProgramNode, read_clevr_questions

PROGRAM = [
    {"function": "scene", "inputs": [], "value_inputs": []},
    {"function": "filter_shape", "inputs": [0], "value_inputs": ["cube"]},
    {"function": "count", "inputs": [1], "value_inputs": []},
]
NODES = (
    ProgramNode("scene"),
    ProgramNode("filter_shape", (0,), ("cube",)),
    ProgramNode("count", (1,)),
)


def make_record(question_index, image_index=0, **overrides):
    return {
        "image_index": image_index,
        "image_filename": f"CLEVR_val_{image_index:06}.png",
        "split": "val",
        "question_index": question_index,
        "question": "How many cubes are there?",
        "answer": "2",
        "program": PROGRAM,
    } | overrides


@pytest.fixture
def write_questions(tmp_path):
    (tmp_path / "images/val").mkdir(parents=True)
    (tmp_path / "questions").mkdir()
    for name in ("CLEVR_val_000000.png", "CLEVR_val_000001.JPEG"):
        (tmp_path / "images/val" / name).touch()

    def write_file(*records, name="CLEVR_val_questions.json", transform=bytes, key="questions"):
        path = tmp_path / "questions" / name
        path.write_bytes(transform(json.dumps({"info": {"split": "val"}, key: records}).encode()))
        return path

    return write_file


@pytest.mark.parametrize(
    "file_options",
    [{}, {"name": "q.json.gz", "transform": gzip.compress}, {"transform": codecs.BOM_UTF8.__add__}],
)
def test_image_paths_resolve_to_png_or_jpeg(file_options, write_questions, tmp_path):
    records = make_record(60), make_record(61, image_index=1, answer="yes")
    path = write_questions(*records, **file_options)
    images = [tmp_path / f"images/val/CLEVR_val_00000{suffix}" for suffix in ("0.png", "1.JPEG")]
    examples = read_dataset(path).examples
    assert [(example.id, example.answers, example.image) for example in examples] == [
        ("60", ("2",), images[0]),
        ("61", ("yes",), images[1]),
    ]
    assert [
        (question.answer, question.image, question.program, question.family)
        for question in read_clevr_questions(path)
    ] == [("2", images[0], NODES, "zero_hop"), ("yes", images[1], NODES, "zero_hop")]


def test_metric_is_exact_match(write_questions):
    metric = read_dataset(write_questions(make_record(0))).metric
    assert [metric.score(answer, ("2",)) for answer in ("2", "3", "2 cubes")] == [1, 0, 0]


def test_missing_answer_and_program_are_none(write_questions):
    record = make_record(0)
    del record["answer"], record["program"]
    assert read_dataset(write_questions(record)).examples[0].answers is None
    [question] = read_clevr_questions(write_questions(record))
    assert (question.answer, question.program, question.family) == (None, None, None)


def test_question_generator_schema_is_converted(write_questions):
    program = [
        {"type": node["function"], "_output": [1], **node, "function": ""} for node in PROGRAM
    ]
    records = [
        make_record(index, answer=answer, program=program)
        for index, answer in enumerate((0, True, False))
    ]
    questions = read_clevr_questions(write_questions(*records))
    assert [question.answer for question in questions] == ["0", "yes", "no"]
    assert [question.program for question in questions] == [NODES] * 3


def test_evaluation_reports_invalid_questions_and_ignores_programs(write_questions):
    invalid_records = make_record(1, image_index=5), make_record(2, question=None), "text"
    dataset = read_dataset(write_questions(make_record(0, program=7), *invalid_records))
    assert [example.id for example in dataset.examples] == ["0"]
    locations = [error.partition(":")[0] for error in dataset.problems]
    assert locations == ["question 2", "question 3", "question 4"]
    assert "no image 'images/val/CLEVR_val_000005.png'" in dataset.problems[0]


@pytest.mark.parametrize(
    "overrides", [{"image_index": 5}, {"question": " "}, {"program": [{"inputs": 1}]}]
)
def test_training_reader_raises_with_question_number(overrides, write_questions):
    with pytest.raises(InvalidInput, match=r"CLEVR_val_questions\.json: question 2: "):
        read_clevr_questions(write_questions(make_record(0), make_record(1, **overrides)))


@pytest.mark.parametrize("reader", [read_dataset, read_clevr_questions])
def test_truncated_file_and_scenes_file_are_rejected(reader, write_questions):
    with pytest.raises(InvalidInput, match="truncated"):
        reader(write_questions(make_record(0), transform=lambda data: data[:-5]))
    with pytest.raises(InvalidInput, match="this is a scenes file"):
        reader(write_questions(make_record(0), key="scenes"))


def test_json_array_with_clevr_keys_is_read_as_user_data(write_questions):
    path = write_questions(
        make_record(0, image_index=1, image="../images/val/CLEVR_val_000000.png")
    )
    path.write_text(json.dumps(json.loads(path.read_text())["questions"]))
    assert read_dataset(path).examples[0].image.name == "CLEVR_val_000000.png"
