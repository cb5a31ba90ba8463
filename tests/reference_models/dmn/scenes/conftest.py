import json
from types import SimpleNamespace

import pytest

from askwhy_server.reference_models.dmn.scenes.writer import SplitConfig, write_split


@pytest.fixture(scope="package")
def generated_split(tmp_path_factory):
    summary = write_split(tmp_path_factory.mktemp("scenes"), SplitConfig(9000, per_scene=15))
    return SimpleNamespace(
        summary=summary,
        scenes=json.loads(summary.scenes_file.read_text())["scenes"],
        questions=json.loads(summary.questions_file.read_text())["questions"],
    )
