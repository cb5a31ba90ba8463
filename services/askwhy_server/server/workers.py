"""Runs a server that loads no model as several processes, which share its ports.

The kernel gives each connection to one worker. This process supervises them, and serves their
metrics under the label `worker`.
"""

import multiprocessing
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.registry import Collector

from askwhy.errors import AskwhyError, InfrastructureError, InvalidInput
from askwhy_server import logs
from askwhy_server.server.app import RunningServer, serve_until_signal, start_metrics_server
from askwhy_server.server.config import ServerSettings
from askwhy_server.server.listener import split_address

_METRICS_TIMEOUT_SECONDS = 5.0


def supervise_workers(
    settings: ServerSettings, log_level: str, on_start: Callable[[str, str | None], None]
) -> None:
    """Serve until SIGTERM or SIGINT, or until a worker exits, which stops the others.

    `on_start` gets the gRPC address and the HTTP URL once every worker is ready.
    """
    settings.validate_role()
    addresses: dict[str, Any] = {
        name: _resolve_free_address(address)
        for name in ("listen", "http", "health")
        if (address := getattr(settings, name))
    }
    worker_settings = replace(settings, metrics=None, **addresses)
    context, connections = multiprocessing.get_context("spawn"), []
    processes: list[BaseProcess] = []
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        stack.callback(_stop_workers, processes)
        for _ in range(settings.workers):
            connection, worker_end = context.Pipe()
            arguments = worker_settings, log_level, worker_end
            (process := context.Process(target=_run_worker, args=arguments)).start()
            worker_end.close()
            connections.append(connection)
            processes.append(process)
        with suppress(EOFError):
            results = [connection.recv() for connection in connections]
            if error := next((r for r in results if isinstance(r, AskwhyError)), None):
                raise error
            if settings.metrics:
                (registry := CollectorRegistry()).register(_WorkerCollector(connections))
                stack.callback(start_metrics_server(settings.metrics, registry).server_close)
            on_start(*results[0])
            wait([process.sentinel for process in processes])
        raise InfrastructureError("a worker process exited, so the others were stopped")


def _resolve_free_address(address: str) -> str:
    """Assign a port for 0, and refuse one that is in use, which the workers would share."""
    host, port = split_address(address)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        with socket.create_server((host, port), family=family) as probe:
            return f"{address.rpartition(':')[0]}:{probe.getsockname()[1]}"
    except OSError as error:
        raise InvalidInput(f"cannot listen on {address}: {error.strerror}") from None


def _stop_workers(processes: Sequence[BaseProcess]) -> None:
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, signal.SIG_IGN)  # A second signal must not end draining.
    for process in processes:
        process.terminate()
    for process in processes:
        process.join()


def _run_worker(settings: ServerSettings, log_level: str, supervisor: Connection) -> None:
    def send_metrics(server: RunningServer) -> None:
        supervisor.send((server.address, server.http_url))
        with suppress(EOFError, OSError):
            while scrape_id := supervisor.recv():
                supervisor.send((scrape_id, list(server.metrics.registry.collect())))
        os.kill(os.getpid(), signal.SIGTERM)  # The supervisor was killed.

    logs.start_logging(log_level)
    try:
        serve_until_signal(
            settings,
            lambda server: threading.Thread(
                target=send_metrics, args=[server], daemon=True
            ).start(),
        )
    except AskwhyError as error:
        supervisor.send(error)


class _WorkerCollector(Collector):
    def __init__(self, connections: Sequence[Connection]) -> None:
        self._connections, self._lock, self._scrape_id = connections, threading.Lock(), 0

    def collect(self) -> Iterator[Metric]:
        merged: dict[str, Metric] = {}
        with self._lock:
            self._scrape_id += 1
            for index, connection in enumerate(self._connections):
                for family in self._fetch_families(connection):
                    empty = Metric(family.name, family.documentation, family.type)
                    merged.setdefault(family.name, empty).samples += [
                        sample._replace(labels=sample.labels | {"worker": str(index)})
                        for sample in family.samples
                    ]
        return iter(merged.values())

    def _fetch_families(self, connection: Connection) -> list[Metric]:
        """Empty if the worker does not respond. Its late response is skipped by the next scrape."""
        connection.send(self._scrape_id)
        while connection.poll(_METRICS_TIMEOUT_SECONDS):
            scrape_id, families = connection.recv()
            if scrape_id == self._scrape_id:
                return list(families)
        return []
