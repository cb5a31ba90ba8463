"""Reads a VQA v1 or v2 questions file, and locates its annotations file and images."""

import hashlib
import re
from pathlib import Path
from typing import Any

from askwhy.errors import InvalidInput
from askwhy_server.context.tables.sheet import decode_utf8
from askwhy_server.datasets.answers import parse_answers
from askwhy_server.datasets.builder import DatasetBuilder
from askwhy_server.datasets.compression import get_uncompressed_name, read_data_file
from askwhy_server.datasets.dataset import Dataset, Example
from askwhy_server.datasets.json_parsing import get_field, parse_json
from askwhy_server.datasets.metrics import METRICS
from askwhy_server.datasets.sidecar_files import FileFinder

_ABSTRACT = "abstract_v002"


def read_vqa(document: dict[str, Any], path: Path, digest: str) -> Dataset:
    """Build a dataset from `document`, the parsed questions file at `path`.

    Examples have gold answers only if an annotations file exists; `digest` then covers it too.
    """
    builder = DatasetBuilder(len(document["questions"]), "question")
    split_match = re.search(r"(train|val|test|test-dev)\d{4}", get_uncompressed_name(path))
    split = str(document.get("data_subtype") or (split_match[0] if split_match else ""))
    split = split.replace("test-dev", "test")  # test-dev uses the test split's images.
    if not re.fullmatch(r"\w+", split):
        raise InvalidInput("'data_subtype' must name the VQA split, such as \"val2014\"")
    is_abstract = _ABSTRACT in f"{get_uncompressed_name(path)} {document.get('data_type')}"
    find_images = _find_abstract_scenes if is_abstract else _find_coco_images
    image_directory, name_format = find_images((path.parent, path.parent.parent), split)
    answers_by_id: dict[str, object] = {}
    if annotations_path := _find_annotations(path):
        data = read_data_file(annotations_path)
        digest = hashlib.sha256(digest.encode() + hashlib.sha256(data).digest()).hexdigest()
        try:
            for entry in get_field(parse_json(decode_utf8(data)), "annotations", list):
                answers_by_id[get_field(entry, "question_id", str)] = entry.get("answers")
        except InvalidInput as error:
            raise InvalidInput(f"in {annotations_path.name}: {error}") from None

    for question_number, entry in enumerate(document["questions"], 1):
        with builder.process_row(question_number):
            question_id = get_field(entry, "question_id", str)
            image = image_directory / name_format.format(get_field(entry, "image_id", str))
            question = get_field(entry, "question", str)
            answers = parse_answers(answers_by_id.get(question_id))
            builder.add_example(Example(question_id, question, answers, image=image))
    return builder.build_dataset(METRICS["vqa"], digest)


def _find_annotations(questions_path: Path) -> Path | None:
    stem = re.sub(r"openended_|multiplechoice_", "", _get_stem(questions_path))
    if "questions" not in stem:
        return None
    stem, finder = stem.replace("questions", "annotations"), FileFinder()
    root = questions_path.parent.parent
    directories = (questions_path.parent, root / "Annotations", root / "annotations")
    paths = (path for parent in directories for path in finder.list_directory(parent).values())
    return next((path for path in paths if _get_stem(path) == stem and path.is_file()), None)


def _get_stem(path: Path) -> str:
    return get_uncompressed_name(path).removesuffix(".txt").removesuffix(".json")


def _find_coco_images(roots: tuple[Path, ...], split: str) -> tuple[Path, str]:
    """Return the image directory under one of `roots`, and the format string of its file names."""
    parents = ("", "Images/mscoco", "Images", "images")
    candidates = (root / parent / split for root in roots for parent in parents)
    if directory := FileFinder().find_first(candidates):
        return directory, f"COCO_{split}_{{:0>12}}.jpg"
    raise InvalidInput(f"images not found; unpack COCO's {split} directory next to this file")


def _find_abstract_scenes(roots: tuple[Path, ...], split: str) -> tuple[Path, str]:
    """Return the scene directory under one of `roots`, and the format string of its file names."""
    # The balanced scenes of 2017 kept the file names of 2015.
    prefix = f"{_ABSTRACT}_{split.replace('2017', '2015')}_"
    default, balanced = f"scene_img_{_ABSTRACT}_{split}", f"scene_img_{_ABSTRACT}_binary_{split}"
    names = (default, f"{balanced}/{default}", f"Images/{_ABSTRACT}/{split}", split, "")
    finder, pattern = FileFinder(), re.compile(rf"{prefix.casefold()}\d+\.png")
    for directory in (root / name for root in roots for name in names):
        if any(map(pattern.fullmatch, finder.list_directory(directory))):
            return directory, f"{prefix}{{:0>12}}.png"
    raise InvalidInput(f"images not found; unpack the {default} directory next to this file")
