"""Reads CLEVR's layout: `questions/CLEVR_val_questions.json`, with images in `images/val/`."""

import codecs
import functools
import os.path
import re
from collections.abc import Sequence
from pathlib import Path

import msgspec

from askwhy import limits
from askwhy.errors import InvalidInput
from askwhy_server.datasets.builder import DatasetBuilder, check_row_count
from askwhy_server.datasets.compression import read_data_file
from askwhy_server.datasets.dataset import Dataset, Example
from askwhy_server.datasets.metrics import METRICS
from askwhy_server.datasets.sidecar_files import FileFinder

_DETECTION_BYTES = 2**16


class ProgramNode(msgspec.Struct, frozen=True, gc=False):
    """One function call of a CLEVR program. The last node returns the answer."""

    function: str
    inputs: tuple[int, ...] = ()
    """The indices of the earlier nodes whose outputs are the arguments."""
    value_inputs: tuple[str, ...] = ()


class ClevrQuestion(msgspec.Struct, frozen=True, gc=False):
    """A training question. `answer`, `program` and `family` are None in CLEVR's test split."""

    question: str
    image: Path
    answer: str | None
    program: tuple[ProgramNode, ...] | None
    family: str | None


class _StoredNode(ProgramNode, frozen=True):
    function: str = ""
    type: str = ""
    """The key under which CLEVR's question generator writes `function`."""


class _QuestionRecord(msgspec.Struct, gc=False):
    question: str
    image_filename: str
    split: str = ""
    question_index: int | None = None
    answer: str | bool | int | None = None


class _TrainingRecord(_QuestionRecord):
    program: tuple[_StoredNode, ...] | None = None


class _FileInfo(msgspec.Struct):
    split: str = ""


class _QuestionsFile(msgspec.Struct):
    # Decoded one at a time, because all of CLEVR's programs together take gigabytes.
    questions: list[msgspec.Raw]
    info: _FileInfo = msgspec.field(default_factory=_FileInfo)


def is_clevr(data: bytes) -> bool:
    """Return whether `data` is a CLEVR questions file or a CLEVR scenes file."""
    prefix = data[:_DETECTION_BYTES]
    has_image_keys = b'"image_filename"' in prefix and b'"image_index"' in prefix
    return has_image_keys and bool(re.search(rb'"(questions|scenes)"\s*:\s*\[\s*\{', prefix))


def read_clevr(data: bytes, path: Path, digest: str) -> Dataset:
    """Parse `data`, the content of `path`, for evaluation. Programs are not decoded."""
    document = _decode_questions_file(data)
    image_finder = _ImageFinder(path, document.info.split)
    builder = DatasetBuilder(len(document.questions), "question")
    for question_number, raw_record in enumerate(document.questions, 1):
        with builder.process_row(question_number):
            record = _decode_json(raw_record, _QuestionRecord)
            question_id = "" if record.question_index is None else str(record.question_index)
            answer, image = _format_answer(record.answer), image_finder.find_image(record)
            answers = None if answer is None else (answer,)
            builder.add_example(Example(question_id, record.question, answers, image=image))
    return builder.build_dataset(METRICS["accuracy"], digest)


def read_clevr_questions(path: Path) -> list[ClevrQuestion]:
    """Return the training questions of `path` in file order. An invalid one raises InvalidInput."""

    @functools.cache  # CLEVR's millions of nodes have only a few hundred distinct values.
    def intern_node(node: _StoredNode) -> ProgramNode:
        return ProgramNode(node.function or node.type, node.inputs, node.value_inputs)

    data, questions, location = read_data_file(path), [], ""
    try:
        document = _decode_questions_file(data)
        check_row_count(len(document.questions))
        image_finder = _ImageFinder(path, document.info.split)
        for question_number, raw_record in enumerate(document.questions, 1):
            location = f"question {question_number}: "
            record = _decode_json(raw_record, _TrainingRecord)
            limits.check_question(record.question)
            program = tuple(map(intern_node, record.program or ())) or None
            family = get_question_family(program) if program else None
            answer, image = _format_answer(record.answer), image_finder.find_image(record)
            questions.append(ClevrQuestion(record.question, image, answer, program, family))
    except InvalidInput as error:
        raise InvalidInput(f"{path}: {location}{error}") from None
    if not questions:
        raise InvalidInput(f"{path}: the file contains no questions")
    return questions


def get_question_family(program: Sequence[ProgramNode]) -> str:
    """Classify `program` by its functions: `question_family_index` differs between generators."""
    functions = [node.function for node in program]
    if functions[-1] in ("equal_integer", "less_than", "greater_than"):
        return "compare_integer"
    if functions[-1].startswith("equal_"):
        return "compare_attribute"
    if "union" in functions:
        return "or"
    if "intersect" in functions:
        return "and"
    if not {"same_size", "same_color", "same_material", "same_shape"}.isdisjoint(functions):
        return "same_attribute"
    return ("zero_hop", "one_hop", "two_hop", "three_hop")[min(functions.count("relate"), 3)]


def _decode_questions_file(data: bytes) -> _QuestionsFile:
    if re.search(rb'"scenes"\s*:\s*\[', data[:_DETECTION_BYTES]):
        raise InvalidInput("this is a scenes file; pass the corresponding file in questions/")
    return _decode_json(data.removeprefix(codecs.BOM_UTF8), _QuestionsFile)


def _decode_json[T](data: bytes | msgspec.Raw, struct_type: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=struct_type)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InvalidInput(f"not in CLEVR's format: {error}") from None


def _format_answer(answer: str | bool | int | None) -> str | None:
    """Convert the question generator's true and 3 to the published dataset's "yes" and "3"."""
    if isinstance(answer, bool):
        return "yes" if answer else "no"
    return None if answer in (None, "") else str(answer)


class _ImageFinder:
    """Resolves and caches the PNG or JPEG path of each question's image."""

    def __init__(self, questions_path: Path, default_split: str) -> None:
        # Symbolic links are not resolved: image paths are relative to the link.
        directory = Path(os.path.abspath(questions_path)).parent  # noqa: PTH100
        self._roots = (directory.parent / "images", directory / "images")
        self._default_split, self._finder = default_split, FileFinder()
        self._images: dict[tuple[str, str], Path | None] = {}

    def find_image(self, record: _QuestionRecord) -> Path:
        key = split, filename = record.split or self._default_split, record.image_filename
        if key not in self._images:
            stem = filename.removesuffix(".png")
            names = (filename, f"{stem}.jpg", f"{stem}.jpeg")
            candidates = (root / split / name for root in self._roots for name in names)
            self._images[key] = self._finder.find_first(candidates)
        if not (image := self._images[key]):
            path = f"images/{split}/{filename}"[-200:]
            raise InvalidInput(f"there is no image {path!r}; unpack images/ next to questions/")
        return image
