"""Checks compose.yaml as `docker-compose config` resolves it, without a container engine."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from askwhy import Client, Credentials
from tests.deploy.cluster import get_image_environment
from tests.deploy.programs import find_program, run_program
from tests.processes import ROOT, find_free_address, get_health_status, wait_until
from tests.server.http_client import send_request

SECRETS = {"ASKWHY_TOKEN": "a-token", "REDIS_PASSWORD": "a-password"}


def resolve_services(**variables):
    arguments = ("--env-file", os.devnull, "--profile", "*", "config", "--format", "json")
    return json.loads(run_program("docker-compose", *arguments, cwd=ROOT, env=variables))[
        "services"
    ]


@pytest.mark.parametrize("name", SECRETS)
def test_config_fails_when_secret_is_empty(name):
    with pytest.raises(AssertionError, match=name):
        resolve_services(**SECRETS | {name: ""})


def test_services_are_read_only_and_publish_only_on_loopback():
    for service in resolve_services(**SECRETS).values():
        assert service["read_only"]
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        files = [
            volume["source"] for volume in service.get("volumes", []) if volume["type"] == "bind"
        ]
        assert all(Path(file).is_file() for file in files)


def test_service_commands_explain_cache_and_pass_health_check(tmp_path):
    services = resolve_services(**SECRETS, ASKWHY_MODEL="examples.sentence_picker:build")
    address, redis_address = find_free_address(), find_free_address()
    local_addresses = {
        "0.0.0.0:50051": address,
        "0.0.0.0:8080": (http_address := find_free_address()),
        "0.0.0.0:9464": find_free_address(),
        "redis:6379": redis_address,
    }
    env = get_image_environment() | {"HF_HOME": str(tmp_path), "HOME": str(tmp_path)}
    for name, value in services["askwhy"]["environment"].items():
        if value is not None:
            for container_address, local_address in local_addresses.items():
                value = value.replace(container_address, local_address)
            assert "0.0.0.0" not in value
            env[name] = value
    name, *options = (part.replace("0.0.0.0", "127.0.0.1") for part in services["redis"]["command"])
    redis_command = [find_program(name), *options, "--port", redis_address.partition(":")[2]]
    health_check_command = [sys.executable, *services["askwhy"]["healthcheck"]["test"][2:]]
    assert (
        subprocess.run(health_check_command, env=env, capture_output=True, check=False).returncode
        == 1
    )

    with ExitStack() as exit_stack:
        for command in (redis_command, ["askwhy", *services["askwhy"]["command"]]):
            process = exit_stack.enter_context(subprocess.Popen(command, env=env, cwd=ROOT))
            exit_stack.callback(process.kill)
        wait_until(lambda: process.poll() is not None or get_health_status(address) == "SERVING")
        subprocess.run(health_check_command, env=env, check=True)
        client = exit_stack.enter_context(Client(address, credentials=Credentials("a-token")))
        explanations = [client.explain("Who ran?", passage="Ivo sat. Mara ran.") for _ in range(2)]
        body = {"question": "Who ran?", "context": {"passage": "Ivo sat. Mara ran."}}
        headers = {"Authorization": "Bearer a-token"}
        response = send_request(f"http://{http_address}", "/v1/explain", body, headers)
    assert response.json["explanation"]["cached"]
    actual = [(explanation.answer, explanation.cached) for explanation in explanations]
    assert actual == [("Mara ran.", False), ("Mara ran.", True)]
