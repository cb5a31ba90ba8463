"""Runs askwhy and Redis servers as child processes on loopback addresses."""

import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parent.parent
ASKWHY = (sys.executable, "-m", "askwhy_server")


def find_free_address():
    with socket.socket() as probe_socket:
        probe_socket.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe_socket.getsockname()[1]}"


def wait_until(condition, timeout_seconds=120):
    """Poll `condition` until it returns a truthy value, and return that value."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"condition not met in {timeout_seconds} s"
        time.sleep(0.02)
    return value


def get_health_status(address, service=""):
    """Return "SERVING" or "NOT_SERVING", or None if the health check RPC fails."""
    with grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
        try:
            request = health_pb2.HealthCheckRequest(service=service)
            response = health_pb2_grpc.HealthStub(channel).Check(request, timeout=1)
        except grpc.RpcError:
            return None
    return health_pb2.HealthCheckResponse.ServingStatus.Name(response.status)


class Server:
    """One `askwhy serve` process, with separate health and metrics ports."""

    def __init__(self, directory, role, options, address=None, env=None):
        self.address = address or find_free_address()
        self.health_address, self.metrics_address = find_free_address(), find_free_address()
        self.log_path = directory / f"{role}-{self.health_address.partition(':')[2]}.log"
        ports = [
            "--listen",
            self.address,
            "--health",
            self.health_address,
            "--metrics",
            self.metrics_address,
        ]
        with self.log_path.open("w") as log:
            command = [*ASKWHY, "serve", role, *ports, *map(str, options)]
            self.process = subprocess.Popen(command, stderr=log, cwd=ROOT, env=env)

    def wait_until_ready(self):
        """Wait until the health check reports SERVING, and return this server."""
        wait_until(
            lambda: (
                self.process.poll() is not None
                or get_health_status(self.health_address) == "SERVING"
            )
        )
        assert self.process.poll() is None, self.log_path.read_text()
        return self

    def get_metric(self, name, **labels):
        """Return the sum of the samples of the metric `name` that have all of `labels`."""
        with urllib.request.urlopen(f"http://{self.metrics_address}/metrics") as response:
            families = list(text_string_to_metric_families(response.read().decode()))
        samples = (sample for family in families for sample in family.samples)
        return sum(
            sample.value
            for sample in samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )


class Redis:
    def __init__(self, directory, options):
        self.port = int(find_free_address().partition(":")[2])
        self.url = f"redis://127.0.0.1:{self.port}"
        options = [str(option).format(port=self.port) for option in options]
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self.process = subprocess.Popen(
            [*command, *options], cwd=directory, stdout=subprocess.DEVNULL
        )
        wait_until(self._is_listening)

    def _is_listening(self):
        with socket.socket() as probe_socket:
            return probe_socket.connect_ex(("127.0.0.1", self.port)) == 0


class Processes:
    """Starts servers without waiting for readiness, and kills them when the `with` block exits."""

    def __init__(self, directory):
        self.directory, self._servers = Path(directory), []

    def start_server(self, role, *options, **server_options):
        self._servers.append(Server(self.directory, role, options, **server_options))
        return self._servers[-1]

    def start_redis(self, *options):
        self._servers.append(Redis(self.directory, options))
        return self._servers[-1]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for server in self._servers:
            server.process.kill()
            server.process.wait()
