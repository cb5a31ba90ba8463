"""Third-party clients and the example application, against running servers."""

import json
import os
import subprocess
import sys
import urllib.request
from contextlib import contextmanager

import pytest

from tests.deploy.programs import run_program, skip_or_fail_missing
from tests.processes import ROOT, find_free_address, wait_until

QUESTION = "Who repaired the café?"
PASSAGE = "Mara built a bridge. Ivo repaired the café."


def assert_matches_python_client(explanation, client):
    expected = client.explain(QUESTION, passage=PASSAGE, model="picker")
    assert explanation["answer"] == "Ivo repaired the café."
    scores = [(word["text"], word["score"]) for word in explanation["words"]]
    assert scores == [(word.text, word.score) for word in expected.words]


def test_grpcurl_calls_explain_through_reflection(cluster, address, client):
    request = {"question": QUESTION, "context": {"passage": PASSAGE}, "model": "picker"}
    response = run_program(
        "grpcurl",
        *("-plaintext", "-emit-defaults", "-d", json.dumps(request)),
        *("-H", f"authorization: Bearer {cluster.secret['token']}"),
        *(address, "askwhy.v1.AttributionService/Explain"),
    )
    assert_matches_python_client(json.loads(response)["explanation"], client)


def test_node_example_returns_explanation(cluster, address, client):
    if not (ROOT / "examples/node/node_modules").is_dir():
        skip_or_fail_missing("examples/node/node_modules")
    env = {"ASKWHY_SERVER": address, "ASKWHY_TOKEN": cluster.secret["token"]}
    env |= {"ASKWHY_MODEL": "picker"}
    response = run_program(
        "node", ROOT / "examples/node/explain.js", QUESTION, PASSAGE, env=os.environ | env
    )
    assert_matches_python_client(json.loads(response), client)


@contextmanager
def run_example_application(server):
    """Run the example application, and yield a function that maps a question to its answer."""
    address = find_free_address()
    options = ["--port", address.partition(":")[2], "--sample", "1", "--server", server]
    command = [sys.executable, "-m", "examples.watch_product", *options]

    def request_answer(question):
        assert process.poll() is None
        try:
            with urllib.request.urlopen(f"http://{address}/?question={question}") as response:
                return json.load(response)["answer"]
        except OSError:
            return None

    with subprocess.Popen(command, cwd=ROOT) as process:
        try:
            yield request_answer
        finally:
            process.kill()


def test_example_application_is_monitored_and_works_after_server_exit(processes):
    server = processes.start_server("all", "--model", "examples.sentence_picker:build")
    with run_example_application(server.address) as request_answer:
        server.wait_until_ready()
        assert (
            wait_until(lambda: request_answer("Who+repaired+it"))
            == "Ivo Brandt repaired it in 1954."
        )
        labels = {"traffic": "monitor", "signal": "question_reliance"}
        assert wait_until(lambda: server.get_metric("askwhy_trust_count", **labels)) == 1
        # The baseline assigns probability 1/3 to each of the three sentences.
        assert server.get_metric("askwhy_trust_sum", **labels) == pytest.approx(2 / 3, abs=0.02)
        server.process.kill()
        assert request_answer("Who+repaired+it") == "Ivo Brandt repaired it in 1954."
