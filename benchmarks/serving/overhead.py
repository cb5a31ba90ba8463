"""Measures one `serve` process's overhead beyond model execution, for 1 and 64 clients.

python -m benchmarks.serving.overhead [dev-v1.1.json]

A tiny model isolates askwhy's overhead. If DATA is given, the default model is measured too.
"""

import asyncio
import tempfile
import time
from collections.abc import Sequence
from itertools import count
from pathlib import Path

import click

from askwhy import AsyncClient
from askwhy_server.datasets import Example, read_dataset
from benchmarks.measurement import DEFAULT_MODEL, print_table
from tests import tiny
from tests.processes import Processes, Server

_request_counter = count()  # Makes each tolerance unique, to bypass caching and coalescing.


def get_device_seconds(server: Server) -> float:
    return server.get_metric("askwhy_batch_seconds_sum")


async def measure_overhead(
    server: Server, examples: Sequence[Example], client_count: int, is_cached: bool = False
) -> dict[str, str]:
    pending_examples, evaluation_counts = iter(examples), []

    async def send_requests(client: AsyncClient) -> None:
        for example in pending_examples:
            tolerance = 0.02 + 1e-12 * (0 if is_cached else next(_request_counter))
            explanation = await client.explain(
                example.question, passage=example.passage, tolerance=tolerance
            )
            evaluation_counts.append(explanation.evaluations)

    async with AsyncClient(server.address) as client:
        await client.describe()
        device_seconds, start_time = get_device_seconds(server), time.perf_counter()
        await asyncio.gather(*(send_requests(client) for _ in range(client_count)))
        wall_seconds, device_seconds = (
            time.perf_counter() - start_time,
            get_device_seconds(server) - device_seconds,
        )
    return {
        "Clients": f"{client_count}, cached" if is_cached else str(client_count),
        "Gradient evaluations": f"{sum(evaluation_counts) / len(evaluation_counts):.1f}",
        "Requests/s": f"{len(examples) / wall_seconds:,.1f}",
        "Model time, ms": f"{1000 * device_seconds / len(examples):,.1f}",
        "Overhead, ms": f"{1000 * (wall_seconds - device_seconds) / len(examples):.1f}",
        "Relative overhead": "" if is_cached else f"{wall_seconds / device_seconds - 1:.1%}",
    }


@click.command(help=__doc__)
@click.argument("data_path", metavar="[DATA]", type=Path, required=False)
def main(data_path: Path | None) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        tiny_examples = [
            Example(str(index), f"Who built bridge {index % 50}?", passage=tiny.PASSAGE)
            for index in range(2_000)
        ]
        tiny_runs = [
            (tiny_examples[:200], 1),
            (tiny_examples, 64),
            (tiny_examples[:1] * 500, 1, True),
        ]
        configurations = [("tiny", tiny.save_model("distilbert", directory), tiny_runs)]
        if data_path:
            real_examples = read_dataset(data_path).sample(72, 3)
            configurations.append(
                ("default", DEFAULT_MODEL, [(real_examples[:8], 1), (real_examples[8:], 64)])
            )
        for name, model, runs in configurations:
            with Processes(directory) as processes:
                server = processes.start_server("all", "--model", model).wait_until_ready()
                rows += [
                    {"Model": name} | asyncio.run(measure_overhead(server, *run)) for run in runs
                ]
    print_table(rows)


if __name__ == "__main__":
    main()
