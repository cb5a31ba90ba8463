"""Failures of the machine end a command with one line and status 3, and Ctrl-C ends it at once."""

import errno
import os
import resource
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import grpc
import pytest

from askwhy import InvalidInput
from askwhy.v1 import model_pb2, model_pb2_grpc
from tests.attack import rule_based_models
from tests.attack.rule_based_models import FIRST_WORD, PASSAGE, QUESTION
from tests.processes import ASKWHY, ROOT, find_free_address

DISK_FULL = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.fixture
def data(tmp_path):
    rows = rule_based_models.generate_records(6)
    return rule_based_models.write_jsonl(tmp_path / "data.jsonl", rows)


def chain_errors(error, cause):
    error.__context__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (DISK_FULL, 3, "the disk is full or failing: No space left on device"),
        (chain_errors(RuntimeError("unexpected position"), DISK_FULL), 3, "the disk is full"),
        (chain_errors(InvalidInput("cannot store features"), DISK_FULL), 3, "cannot store"),
        (Exception("No space left on device (os error 28)"), 3, "the disk is full"),
        (MemoryError(), 3, "out of memory"),
        (KeyError("name"), 3, "unexpected KeyError"),
        (PermissionError(errno.EACCES, "Permission denied", "out"), 2, "out: Permission denied"),
    ],
)
def test_error_determines_message_and_status(cli, data, monkeypatch, error, status, message):
    def raise_error(*_, **__):
        raise error

    monkeypatch.setattr("askwhy_server.api.evaluate", raise_error)
    result = cli("evaluate", data)
    assert result.status == status and message in result.err.splitlines()[-1]
    assert ("Traceback" in result.err) == isinstance(error, KeyError)


def test_missing_server_exits_three(cli):
    result = cli("explain", QUESTION, "--passage", PASSAGE, "--server", find_free_address())
    assert result.status == 3 and "no service at 127.0.0.1" in result.err


def test_audit_resumes_after_write_error(cli, data, tmp_path):
    arguments = "audit", data, "--out", tmp_path / "out", "--model", FIRST_WORD, "--attack=prefix"
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4_096, limits[1]))
    try:
        result = cli(*arguments)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert result.status == 3 and "the disk is full or failing" in result.err.splitlines()[-1]
    assert cli(*arguments).status == 0


class UnavailableServicer(model_pb2_grpc.ModelServiceServicer):
    def __init__(self):
        self.was_called = Event()

    def Describe(self, request, context):
        return model_pb2.DescribeResponse()

    def Predict(self, request, context):
        self.was_called.set()
        context.abort(grpc.StatusCode.UNAVAILABLE, "down")


def test_interrupt_during_outage_ends_backoff(data):
    server, servicer = grpc.server(ThreadPoolExecutor(1)), UnavailableServicer()
    model_pb2_grpc.add_ModelServiceServicer_to_server(servicer, server)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    # With a first delay of a minute, only a cancelled backoff lets the process exit in time.
    code = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler);"
        "from askwhy_server.model_client import retries; retries.BACKOFF_SECONDS = 60;"
        "from askwhy_server.cli.main import main; main()"
    )
    command = [sys.executable, "-c", code, "evaluate", data, "--server", address]
    with subprocess.Popen(command, cwd=ROOT) as process:
        try:
            assert servicer.was_called.wait(120)
            process.send_signal(signal.SIGINT)
            assert process.wait(50) == 130
        finally:
            process.kill()
            server.stop(None)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_full_standard_output_exits_three():
    with Path("/dev/full").open("w") as output:
        command = [*ASKWHY, "attack", "--json", "--help"]
        result = subprocess.run(
            command, stdout=output, stderr=subprocess.PIPE, text=True, check=False
        )
    assert (result.returncode, result.stderr) == (
        3,
        "askwhy: the disk is full or failing: No space left on device\n",
    )
