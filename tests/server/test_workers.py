"""`askwhy serve attribution --workers N`, as real processes."""

import psutil
import pytest

from askwhy import Client
from askwhy_server.inference.config import ModelSettings
from askwhy_server.server.config import ServerSettings
from askwhy_server.server.local import serve_in_background
from tests import tiny
from tests.processes import Processes, wait_until


@pytest.fixture(scope="module")
def upstream(tiny_model):
    settings = ServerSettings(model=ModelSettings(str(tiny_model("bert"))))
    with serve_in_background(settings) as server:
        yield f"tiny={server.address}"


def start_workers(processes, upstream):
    server = processes.start_server("attribution", "--upstream", upstream, "--workers", 2)
    wait_until(lambda: server.log_path.read_text().count('"serving"') == 2)
    children = psutil.Process(server.process.pid).children()
    return server, [child for child in children if "--multiprocessing-fork" in child.cmdline()]


def test_workers_share_the_port_and_report_their_metrics(upstream, tmp_path, tiny_client):
    expected = tiny_client("bert").explain(tiny.QUESTION, passage=tiny.PASSAGE)
    with Processes(tmp_path) as processes:
        server, workers = start_workers(processes, upstream)
        for _ in range(20):
            with Client(server.address) as client:
                assert client.explain(tiny.QUESTION, passage=tiny.PASSAGE).words == expected.words
        counts = [
            server.get_metric("askwhy_requests_total", method="Explain", worker=worker)
            for worker in "01"
        ]
        assert sum(counts) == 20
        assert min(counts) > 0
        rival = processes.start_server(
            "attribution", "--upstream", upstream, "--workers", 2, address=server.address
        )
        assert rival.process.wait() == 2
        assert "in use" in rival.log_path.read_text()
        server.process.terminate()
        assert server.process.wait() == 0
        assert not any(worker.is_running() for worker in workers)


def test_exit_of_one_worker_stops_the_server_with_status_3(upstream, tmp_path):
    with Processes(tmp_path) as processes:
        server, workers = start_workers(processes, upstream)
        workers[0].kill()
        assert server.process.wait() == 3
        assert not workers[1].is_running()


def test_workers_exit_when_the_supervisor_is_killed(upstream, tmp_path):
    with Processes(tmp_path) as processes:
        server, workers = start_workers(processes, upstream)
        server.process.kill()
        assert psutil.wait_procs(workers, 60)[1] == []


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["all"], "--workers is for a server that loads no model"),
        (["attribution", "--upstream", "a=127.0.0.1:1", "--redis", "http://x"], "--redis"),
    ],
)
def test_invalid_settings_are_refused(arguments, expected_message, tmp_path):
    with Processes(tmp_path) as processes:
        server = processes.start_server(*arguments, "--workers", 2)
        assert server.process.wait() == 2
        assert expected_message in server.log_path.read_text()
