"""Released checkpoints and ONNX exports give the released explanations."""

import os

import pytest

from tests.released.comparison import assert_has_keys, assert_superset, read_json, read_snapshot
from tests.released.inspection import describe_export, run_json_command

EXPLANATIONS = read_snapshot("explanations")
EXPORTS = read_snapshot("exports")
TOLERANCE = 1e-5
# Each export takes seconds of tracing. Explaining with the released exports already checks the
# graph and input names that each adapter uses.
EXPORTED_FAMILIES = list(EXPORTS) if os.environ.get("TEST_ALL_EXPORTS") else ["show-ask-attend"]


@pytest.mark.parametrize("model", EXPLANATIONS)
def test_model_gives_released_explanation(cli, working_directory, model):
    """This includes the fingerprint, without which a stored audit of the model cannot resume."""
    snapshot = EXPLANATIONS[model]
    assert_superset(run_json_command(cli, *snapshot["command"]), snapshot["output"], TOLERANCE)


@pytest.mark.parametrize("family", EXPORTED_FAMILIES)
def test_new_export_has_released_file_and_input_names(cli, working_directory, family):
    snapshot, directory = EXPORTS[family], working_directory / "exports" / family
    manifest_keys = read_json(directory / "askwhy-export.json").keys()
    output = run_json_command(cli, "export", "--model", snapshot["model"], "--out", directory)
    assert_superset(describe_export(directory), snapshot["files"])
    assert_has_keys(output, snapshot["output_keys"])
    assert read_json(directory / "askwhy-export.json").keys() >= manifest_keys
