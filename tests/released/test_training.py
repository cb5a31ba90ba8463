"""Released training runs resume, and new runs keep the released settings and file layout."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.released.comparison import assert_has_keys, assert_superset, read_json, read_snapshot
from tests.released.inspection import describe_new_run, run_json_command

TRAINING = read_snapshot("training")
PRESETS = [(network, preset) for network in TRAINING for preset in TRAINING[network]["presets"]]
# Relative to the norm of the weight update after resuming. It is not near machine precision
# because Adam amplifies rounding errors in gradients that are close to zero.
MAX_RELATIVE_ERROR = 0.02


def compute_distance(weights, other_weights):
    differences = [(weights[key].astype(float) - other_weights[key]).ravel() for key in weights]
    return np.linalg.norm(np.concatenate(differences))


@pytest.mark.parametrize("network", TRAINING)
def test_interrupted_run_resumes_to_released_weights(cli, working_directory, network):
    snapshot, directory = TRAINING[network], working_directory / "runs" / network
    initial_weights = load_file(directory / "weights.safetensors")
    initial_history = read_json(directory / "training.json")["history"]
    output = run_json_command(cli, *snapshot["resume_command"], "--out", directory)

    expected_weights = load_file(f"runs/{network}-resumed.safetensors")
    error = compute_distance(expected_weights, load_file(directory / "weights.safetensors"))
    assert error < MAX_RELATIVE_ERROR * compute_distance(expected_weights, initial_weights)
    record = read_json(directory / "training.json")
    assert record["history"][: len(initial_history)] == initial_history
    assert_has_keys(record, snapshot["record_keys"])
    assert_has_keys(output, snapshot["output_keys"])


@pytest.mark.parametrize("network", TRAINING)
def test_new_run_writes_released_keys_and_shapes(cli, working_directory, network):
    snapshot = TRAINING[network]
    files = describe_new_run(cli, snapshot["checkpoint_command"], working_directory / "new")
    assert_superset(files, snapshot["new_run"])


@pytest.mark.parametrize(("network", "preset"), PRESETS)
def test_preset_keeps_released_names_and_values(cli, working_directory, network, preset):
    """A finished run reopens only if today's settings equal its stored ones, so nothing trains."""
    settings = TRAINING[network]["presets"][preset]
    directory = working_directory / "checkpoints" / network
    record = read_json(directory / "training.json")
    record["run"] |= settings
    (directory / "training.json").write_text(json.dumps(record))
    command = [part for part in TRAINING[network]["checkpoint_command"] if "--set=" not in part]
    command += ["--preset", preset, "--out", directory]
    assert_superset(run_json_command(cli, *command)["run"], settings)

    overrides = [f"--set={name}={value}" for name, value in settings.items() if value is not None]
    assert_superset(run_json_command(cli, *command, *overrides)["run"], settings)
    assert cli(*command, "--set=rate=0.5").status == 2
