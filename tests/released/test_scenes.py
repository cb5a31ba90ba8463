"""`askwhy scenes` reproduces the released directory from the same seed."""

from pathlib import Path

from PIL import Image

from tests.released.comparison import assert_superset, read_json, read_snapshot
from tests.released.inspection import run_json_command


def read_pixels(path):
    with Image.open(path) as image:
        return image.size, image.convert("RGB").tobytes()


def test_same_seed_gives_released_questions_scenes_and_images(cli, working_directory):
    run_json_command(cli, *read_snapshot("commands")["scenes"]["command"])
    released, generated = Path("scenes"), Path("scratch/scenes")
    for name in ("questions/CLEVR_train_questions.json", "scenes/CLEVR_train_scenes.json"):
        assert_superset(read_json(generated / name), read_json(released / name))
    for name in ("images/train/CLEVR_train_000000.png", "images/train/CLEVR_train_000001.png"):
        assert read_pixels(generated / name) == read_pixels(released / name)
