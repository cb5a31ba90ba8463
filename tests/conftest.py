import functools
import logging
import sys
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import settings

from askwhy_server import local
from askwhy_server.cli.main import main
from askwhy_server.inference.telemetry import disable_telemetry
from askwhy_server.reference_models import NETWORKS
from tests.chat_server import ChatServer
from tests.processes import Processes

disable_telemetry()  # Some tests import onnxruntime before any model is loaded.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """`tiny_model(family, seed=0)` returns the directory of a model from tests/tiny.py."""

    @functools.cache
    def save_model_once(family, seed=0):
        from tests import tiny

        return tiny.save_model(family, tmp_path_factory.mktemp(family), seed)

    return save_model_once


@pytest.fixture(scope="session")
def tiny_client(tiny_model):
    """`tiny_client(family)` returns a client of that tiny model, shared by all tests."""
    with ExitStack() as stack:

        @functools.cache
        def get_client(family):
            return stack.enter_context(local(tiny_model(family), device="cpu", max_answer_tokens=4))

        yield get_client


@pytest.fixture
def processes(tmp_path):
    with Processes(tmp_path) as process_group:
        yield process_group


@pytest.fixture
def chat_server(monkeypatch):
    monkeypatch.delenv("ASKWHY_API_KEY", raising=False)
    with ChatServer() as server:
        yield server


@pytest.fixture
def cli(monkeypatch, capsys):
    """`cli(*arguments)` runs `askwhy` in this process, and returns `status`, `out` and `err`."""

    # `serve` would leave a log handler attached to this test's captured stream.
    monkeypatch.setattr("askwhy_server.logs.start_logging", lambda level: None)

    def run_command(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["askwhy", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(status=exit_info.value.code or 0, out=out, err=err)

    return run_command


@pytest.fixture(scope="session")
def onnx_export(tiny_model, tmp_path_factory):
    """`onnx_export(family)` returns a shared, read-only export of a tiny or bundled model."""

    @functools.cache
    def export_model_once(family):
        from askwhy_server.loading.onnx_export.exporter import export_model

        output_directory = tmp_path_factory.mktemp("exports") / family
        # pytest's log capture would enable torch's slow structured logging of every traced tensor.
        with mock.patch.object(logging.getLogger("torch.__trace"), "handlers", []):
            export_model(family if family in NETWORKS else tiny_model(family), output_directory)
        return output_directory

    return export_model_once
