"""Reads DAQUAR: alternating question and answer lines, where each question names its image."""

import re
from pathlib import Path

from askwhy.errors import InvalidInput
from askwhy_server.datasets.builder import DatasetBuilder
from askwhy_server.datasets.dataset import Dataset, Example
from askwhy_server.datasets.metrics import METRICS
from askwhy_server.datasets.sidecar_files import FileFinder

_IMAGE_ID = re.compile(r"image\d+")
_IMAGE_DIRECTORIES = ("nyu_depth_images", "images", "")


def is_daquar(prefix: str) -> bool:
    """Return whether the first non-blank line of `prefix` is a question with an image id."""
    first_line = prefix.lstrip().partition("\n")[0].partition("\r")[0].strip()
    return bool(re.search(r"\bimage\d+\b[^,;\t\"]*\?$", first_line))


def read_daquar(text: str, path: Path, digest: str) -> Dataset:
    """Parse `text`, the content of `path`. "in the image12 ?" becomes "in the image?"."""
    stripped_lines = map(str.strip, text.splitlines())
    lines = [(line_number, line) for line_number, line in enumerate(stripped_lines, 1) if line]
    # Lines are classified by content, so that a missing line does not misalign the later pairs.
    is_question = [bool(_IMAGE_ID.search(line)) or line.endswith("?") for _, line in lines]
    builder, images = DatasetBuilder(sum(is_question)), _find_images(path.parent)
    for index, (line_number, line) in enumerate(lines):
        with builder.process_row(line_number):
            if not is_question[index]:
                if index == 0 or not is_question[index - 1]:
                    raise InvalidInput("the answer has no question on the previous line")
                continue
            if not (match := _IMAGE_ID.search(line)):
                raise InvalidInput("the question has no image id, such as image12")
            if index + 1 == len(lines) or is_question[index + 1]:
                raise InvalidInput("the question has no answer on the next line")
            if match[0] not in images:
                raise InvalidInput(f"there is no image file {match[0][:20]}.png or .jpg")
            question = _IMAGE_ID.sub("image", line).replace(" ?", "?")
            answer = lines[index + 1][1].replace("_", " ")
            builder.add_example(Example("", question, (answer,), image=images[match[0]]))
    return builder.build_dataset(METRICS["accuracy"], digest)


def _find_images(data_directory: Path) -> dict[str, Path]:
    """Return paths by image id, from the first candidate directory that contains images."""
    finder, roots = FileFinder(), (data_directory, data_directory.parent)
    for directory in (root / name for root in roots for name in _IMAGE_DIRECTORIES):
        images = {
            match[1]: path
            for name, path in finder.list_directory(directory).items()
            if (match := re.fullmatch(r"(image\d+)\.(?:png|jpe?g)", name))
        }
        if images:
            return images
    raise InvalidInput("images not found; unpack the nyu_depth_images directory next to this file")
