"""Today's options, Python names, protos, JSON keys and metrics include the released ones."""

import json
from pathlib import Path

import pytest

from tests.released import inspection
from tests.released.comparison import assert_has_keys, assert_superset, read_snapshot

OPTIONS = read_snapshot("options")
COMMANDS = read_snapshot("commands")
PYTHON_NAMES = read_snapshot("python")


@pytest.mark.parametrize("command", OPTIONS)
def test_command_keeps_options_variables_and_defaults(cli, command):
    options = inspection.describe_options(cli, command)
    for name in options.keys() & OPTIONS[command].keys():
        # Every released command line still parses if a parameter becomes optional or repeatable.
        options[name]["required"] |= OPTIONS[command][name]["required"]
        options[name]["multiple"] &= OPTIONS[command][name]["multiple"]
    assert_superset(options, OPTIONS[command])


@pytest.mark.parametrize("name", COMMANDS)
def test_command_keeps_json_keys_and_exit_status(cli, working_directory, name):
    """The keys of `audit`, `export`, `train` and `serve` are checked with their other output."""
    result = cli(*COMMANDS[name]["command"], "--json")
    assert result.status == COMMANDS[name]["status"], result.err
    assert_has_keys(json.loads(result.out), COMMANDS[name]["output_keys"])


@pytest.mark.parametrize("name", PYTHON_NAMES)
def test_python_name_keeps_parameters_and_defaults(name):
    assert_superset(inspection.describe_python_name(name), PYTHON_NAMES[name])


def test_documented_dataset_snippet_runs(working_directory):
    from askwhy_server.datasets import read_dataset, summarise

    dataset = read_dataset(Path("data/passages.json"))
    examples = dataset.sample(100, seed=0)
    assert examples[0].question == "Who built the Kell bridge?"
    assert examples[0].passage == "Mara Voss built the Kell bridge in 1911."
    scores = [dataset.metric.score("Mara Voss", example.answers) for example in examples]
    assert summarise(examples, scores) == 100 / 8
    assert list(dataset.problems) == []


def test_protos_keep_messages_fields_enums_and_methods():
    assert_superset(inspection.describe_protos(), read_snapshot("protos"))


def test_server_keeps_json_keys_and_metric_names_and_labels(working_directory):
    assert_superset(inspection.describe_server(), read_snapshot("server"))
