import functools
import json
from contextlib import ExitStack

import pytest

from askwhy_server.inference.config import ModelSettings
from askwhy_server.server.config import ServerSettings
from askwhy_server.server.local import serve_in_background
from tests.attack import rule_based_models


@pytest.fixture(scope="package")
def get_address():
    """`get_address(model)` returns the address of a shared server of the factory `model`."""
    with ExitStack() as stack:

        @functools.cache
        def start_server(model):
            settings = ServerSettings(model=ModelSettings(model))
            return stack.enter_context(serve_in_background(settings)).address

        yield start_server


@pytest.fixture
def data(tmp_path):
    return rule_based_models.write_jsonl(
        tmp_path / "data.jsonl", rule_based_models.generate_records(30)
    )


@pytest.fixture
def run_audit(cli, get_address, data, tmp_path):
    """Runs `askwhy audit --json` into `tmp_path / name`; the result has `summary`, `directory`."""

    def run_command(name, *options, model=rule_based_models.FIRST_WORD, data=data):
        directory, address = tmp_path / name, get_address(model)
        result = cli("audit", data, "--out", directory, "--server", address, "--json", *options)
        result.summary, result.directory = json.loads(result.out), directory
        return result

    return run_command
