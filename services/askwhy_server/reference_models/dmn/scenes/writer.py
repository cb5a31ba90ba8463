"""Writes one split in CLEVR's directory layout, one scene at a time."""

import os.path
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, repeat
from pathlib import Path

import msgspec

from askwhy.errors import InvalidInput
from askwhy_server.reference_models.dmn.scenes import scene_graph
from askwhy_server.reference_models.dmn.scenes.questions import QuestionGenerator
from askwhy_server.reference_models.dmn.scenes.rendering import render_scene
from askwhy_server.reference_models.dmn.scenes.scene_graph import ATTRIBUTES, HEIGHT, WIDTH, Scene

FORMAT_VERSION = 1

_PIXELS_PER_UNIT = 21  # Maps the objects' centers into CLEVR's coordinate range of -3 to 3.
_Z_COORDINATES = {"large": 0.7, "small": 0.35}
_DIRECTIONS = {
    "left": (-1, 0, 0),
    "right": (1, 0, 0),
    "behind": (0, 1, 0),
    "front": (0, -1, 0),
    "above": (0, 0, 1),
    "below": (0, 0, -1),
}


@dataclass(frozen=True)
class SplitConfig:
    """The options of `askwhy scenes`, which validates them. The fields are stored under `info`."""

    count: int
    """The number of questions."""
    seed: int = 0
    split: str = "train"
    per_scene: int = 10
    """The number of questions about each scene."""
    scale: int = 1
    """The multiplier of the image's width and height."""
    zero_hop_weight: int = 1
    """The frequency of zero-hop questions, as a multiple of their frequency in CLEVR."""


@dataclass(frozen=True)
class SplitSummary:
    """The fields are the keys of `askwhy scenes --json`."""

    questions_file: Path
    scenes_file: Path
    images: Path
    num_questions: int
    num_scenes: int


def write_split(
    directory: Path, config: SplitConfig, on_progress: Callable[[int], None] = lambda _: None
) -> SplitSummary:
    """Add a split to `directory`. Its files are renamed into position once all are complete.

    `on_progress` receives each scene's question count. Raises InvalidInput if the split exists.
    """
    split = config.split
    images = directory / "images" / split
    scenes_file = directory / "scenes" / f"CLEVR_{split}_scenes.json"
    questions_file = directory / "questions" / f"CLEVR_{split}_questions.json"
    targets = (images, scenes_file, questions_file)
    _check_absent(targets)
    for target in targets:
        target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f"unfinished-{split}-", dir=directory) as staging:
        staged_paths = [Path(staging, target.name) for target in targets]
        scene_count = _write_files(staged_paths, config, on_progress)
        _check_absent(targets)  # A concurrent run may have finished first.
        for staged_path, target in zip(staged_paths, targets, strict=True):
            staged_path.rename(target)
    return SplitSummary(questions_file, scenes_file, images, config.count, scene_count)


def _check_absent(paths: tuple[Path, ...]) -> None:
    if existing := ", ".join(str(path) for path in paths if os.path.lexists(path)):
        raise InvalidInput(f"the split already exists; use another directory or remove {existing}")


def _write_files(paths: list[Path], config: SplitConfig, on_progress: Callable[[int], None]) -> int:
    """Write the image directory, scenes file and questions file, and return the scene count."""
    image_directory, scenes_file, questions_file = paths
    image_directory.mkdir()
    generator = QuestionGenerator(config.seed, config.split, config.zero_hop_weight)
    scene_count = question_count = 0
    with (
        _open_json_list(scenes_file, "scenes", config) as write_scene,
        _open_json_list(questions_file, "questions", config) as write_question,
    ):
        while (remaining_count := config.count - question_count) > 0:
            scene = scene_graph.generate_scene(config.seed, config.split, scene_count)
            filename = f"CLEVR_{config.split}_{scene_count:06}.png"
            render_scene(scene, config.scale).save(image_directory / filename, compress_level=3)
            image = {"split": config.split, "image_index": scene_count, "image_filename": filename}
            write_scene(image | _serialize_scene(scene, config.scale))
            questions = generator.generate_questions(scene, min(config.per_scene, remaining_count))
            for index, question in enumerate(questions, question_count):
                write_question(image | {"question_index": index} | question._asdict())
            scene_count, question_count = scene_count + 1, question_count + len(questions)
            on_progress(len(questions))
    return scene_count


@contextmanager
def _open_json_list(path: Path, key: str, config: SplitConfig) -> Iterator[Callable[[object], int]]:
    """Yield a function that streams records into the list at `key` of a JSON file, one a line."""
    info = {"generator": "askwhy scenes", "format_version": FORMAT_VERSION, **vars(config)}
    separators = chain([b"\n"], repeat(b",\n"))
    with path.open("wb") as file:
        file.write(b'{"info":%b,"%b":[' % (msgspec.json.encode(info), key.encode()))
        yield lambda record: file.write(next(separators) + msgspec.json.encode(record))
        file.write(b"\n]}\n")


def _serialize_scene(scene: Scene, scale: int) -> dict[str, object]:
    objects = []
    for attributes, x, y in scene:
        position = [round(value / _PIXELS_PER_UNIT, 3) for value in (x - WIDTH / 2, HEIGHT / 2 - y)]
        geometry = {
            "rotation": 0,
            "3d_coords": (*position, _Z_COORDINATES[attributes[0]]),
            "pixel_coords": (x * scale + scale // 2, y * scale + scale // 2, 0),
        }
        objects.append(dict(zip(ATTRIBUTES, attributes, strict=True)) | geometry)
    relationships = scene_graph.compute_relationships(scene)
    return {"objects": objects, "relationships": relationships, "directions": _DIRECTIONS}
