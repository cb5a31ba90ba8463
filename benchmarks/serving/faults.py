"""Measures latency and memory under injected faults, with real server processes and Redis.

python -m benchmarks.serving.faults [FAULT]...

The model simulates an accelerator: 5 ms per row, without CPU use. tests/server has the
functional tests of these faults.
"""

import asyncio
import io
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import click
import grpc
import numpy as np
from PIL import Image

from askwhy import AskwhyError, AsyncClient, Client
from askwhy.v1.attribution_pb2 import ExplainRequest
from askwhy.v1.attribution_pb2_grpc import AttributionServiceStub
from askwhy.v1.types_pb2 import Context, Table
from benchmarks.measurement import get_memory_megabytes, print_table, time_call
from tests.processes import Processes, Server, get_health_status, wait_until

PASSAGE = "Mara Voss built the Kell bridge in 1911. It spans the Orn river."
Measurement = tuple[str, float, str, float]
"""(description, value, comparison, target), where `comparison` is "<=" or ">="."""
_question_counter = count()


def make_unique_question() -> str:
    return f"Who built bridge {next(_question_counter)} over the Orn river?"


@contextmanager
def run_deployment(
    processes: Processes, *options: object
) -> Iterator[tuple[Server, Server, Client]]:
    model = processes.start_server("model", "--model", "tests.fault_models:Slow")
    attribution_server = processes.start_server(
        "attribution", "--upstream", f"m={model.address}", *options
    )
    model.wait_until_ready()
    with Client(attribution_server.wait_until_ready().address) as client:
        client.explain(make_unique_question(), passage=PASSAGE)
        yield model, attribution_server, client


def measure_suspended_redis(processes: Processes) -> Iterator[Measurement]:
    cache = processes.start_redis()
    with run_deployment(processes, "--redis", cache.url) as (_, _, client):

        def time_explain() -> float:
            return time_call(client.explain, make_unique_question(), passage=PASSAGE, steps=4)[0]

        median_latency, max_latency = np.median([time_explain() for _ in range(20)]), 0.0
        cache.process.send_signal(signal.SIGSTOP)
        resume_time = time.monotonic() + 30
        while time.monotonic() < resume_time:
            max_latency = max(max_latency, time_explain())
        cache.process.send_signal(signal.SIGCONT)
        recovery_seconds, _ = time_call(
            wait_until, lambda: client.explain("Who?", passage=PASSAGE).cached
        )
    yield (
        "Redis suspended for 30 s: maximum added latency, ms",
        1000 * (max_latency - median_latency),
        "<=",
        250,
    )
    yield "Time until cache hits resume, s", recovery_seconds, "<=", 10


def measure_sigterm(processes: Processes) -> Iterator[Measurement]:
    with (
        run_deployment(processes) as (_, attribution_server, client),
        ThreadPoolExecutor(20) as pool,
    ):
        calls = [
            pool.submit(client.explain, make_unique_question(), passage=PASSAGE, steps=30)
            for _ in range(20)
        ]
        wait_until(lambda: attribution_server.get_metric("askwhy_cache_lookups_total") == 21)
        attribution_server.process.terminate()
        seconds, _ = time_call(
            wait_until, lambda: get_health_status(attribution_server.address) == "NOT_SERVING"
        )
        failure_count = sum(call.exception() is not None for call in calls)
    yield "SIGTERM with 20 calls: time until NOT_SERVING, s", seconds, "<=", 1
    yield "Failed calls", failure_count, "<=", 0


async def _generate_load(
    address: str, rate: float, seconds: float
) -> tuple[float, list[float], int]:
    """Send `rate` requests/s. Return (explanations/s, rejection latencies, other error count)."""
    outcomes, rejection_latencies, start_time = Counter[str](), [], time.monotonic()

    async def send_request(client: AsyncClient) -> None:
        send_time = time.monotonic()
        try:
            await client.explain(make_unique_question(), passage=PASSAGE)
            outcomes["served"] += time.monotonic() < start_time + seconds
        except AskwhyError as error:
            if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
                rejection_latencies.append(time.monotonic() - send_time)
            else:
                outcomes["failed"] += 1

    async with AsyncClient(address) as client, asyncio.TaskGroup() as calls:
        for index in range(int(rate * seconds)):
            await asyncio.sleep(start_time + index / rate - time.monotonic())
            calls.create_task(send_request(client))
    return outcomes["served"] / seconds, rejection_latencies, outcomes["failed"]


def measure_overload(processes: Processes) -> Iterator[Measurement]:
    with run_deployment(processes) as (model, attribution_server, client):
        with ThreadPoolExecutor(8) as pool:
            calls = (
                pool.submit(client.explain, make_unique_question(), passage=PASSAGE)
                for _ in range(120)
            )
            peak_throughput = 120 / time_call(lambda: [call.result() for call in list(calls)])[0]
        memory_before = [
            get_memory_megabytes("VmRSS", server.process.pid)
            for server in (model, attribution_server)
        ]
        throughput, rejection_latencies, failure_count = asyncio.run(
            _generate_load(attribution_server.address, 5 * peak_throughput, 60)
        )
        memory_after = [
            get_memory_megabytes("VmHWM", server.process.pid)
            for server in (model, attribution_server)
        ]
    yield (
        "Five times the load for 60 s: maximum rejection latency, ms",
        1000 * max(rejection_latencies),
        "<=",
        100,
    )
    yield "Throughput, % of the peak", 100 * throughput / peak_throughput, ">=", 80
    yield "Memory growth, %", 100 * (max(np.divide(memory_after, memory_before)) - 1), "<=", 20
    yield "Other errors", failure_count, "<=", 0


def measure_audit_contention(processes: Processes) -> Iterator[Measurement]:
    with run_deployment(processes) as (model, _, client), ThreadPoolExecutor(8) as pool:

        def measure_p95_latency() -> float:
            latencies = []
            for _ in range(20):
                latencies.append(
                    time_call(client.explain, make_unique_question(), passage=PASSAGE)[0]
                )
                time.sleep(0.2)
            return float(np.percentile(latencies, 95))

        def send_audit_batch() -> None:
            client.predict_many(
                [make_unique_question() for _ in range(71)], passage=PASSAGE, traffic="audit"
            )

        idle_latency, batch_seconds = (
            measure_p95_latency(),
            time_call(send_audit_batch)[0],
        )  # 71 rows of 9 tokens fill one batch.
        audit_calls = [pool.submit(send_audit_batch) for _ in range(200)]
        wait_until(lambda: model.get_metric("askwhy_queued_rows") > 200)
        busy_latency, completed_count = (
            measure_p95_latency(),
            sum(call.done() for call in audit_calls),
        )
        for call in audit_calls:
            call.cancel()
    yield (
        "During an audit: p95 latency above idle, in batch durations",
        (busy_latency - idle_latency) / batch_seconds,
        "<=",
        2,
    )
    yield "Audit batches completed", completed_count, ">=", 1


def measure_oversized_inputs(processes: Processes) -> Iterator[Measurement]:
    Image.new("1", (13_000, 13_000)).save(image_file := io.BytesIO(), "PNG")
    table = Table(file=b"a,b\n" + b"1,2\n" * 1_000_000)
    inputs = {
        "An image bomb": ("Visual", "Who?", Context(image=image_file.getvalue())),
        "A million-row table": ("Tabular", "Who?", Context(table=table)),
        "A 1 MB question": ("FaultFree", "x" * 2**20, Context(passage=PASSAGE)),
    }
    for name, (model, question, context) in inputs.items():
        server = processes.start_server(
            "all", "--model", f"tests.fault_models:{model}"
        ).wait_until_ready()
        Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # Resets the peak.
        memory_before = get_memory_megabytes("VmRSS", server.process.pid)
        # Use the stub directly, because the client rejects some inputs before sending them.
        with grpc.insecure_channel(server.address) as channel:
            call = AttributionServiceStub(channel).Explain.future
            request = ExplainRequest(question=question, context=context)
            seconds, error = time_call(lambda: call(request).exception())  # noqa: B023
        assert error.code() == grpc.StatusCode.INVALID_ARGUMENT, error
        yield f"{name}: rejection latency, ms", 1000 * seconds, "<=", 200
        peak_memory = get_memory_megabytes("VmHWM", server.process.pid)
        yield "Memory added, MB", peak_memory - memory_before, "<=", 50


FAULTS: dict[str, Callable[[Processes], Iterator[Measurement]]] = {
    "frozen_redis": measure_suspended_redis,
    "sigterm": measure_sigterm,
    "overload": measure_overload,
    "audit": measure_audit_contention,
    "oversized": measure_oversized_inputs,
}


@click.command(help=__doc__)
@click.argument("faults", type=click.Choice(list(FAULTS)), nargs=-1)
def main(faults: tuple[str, ...]) -> None:
    rows, is_target_missed = [], False
    for fault in faults or FAULTS:
        with tempfile.TemporaryDirectory() as directory, Processes(directory) as processes:
            for name, value, comparison, target in FAULTS[fault](processes):
                is_target_missed |= not (value <= target if comparison == "<=" else value >= target)
                rows.append(
                    {"": name, "Measured": f"{value:.3g}", "Target": f"{comparison} {target}"}
                )
    print_table(rows)
    raise SystemExit(is_target_missed)


if __name__ == "__main__":
    main()
