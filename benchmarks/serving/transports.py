"""Measures how much longer an explanation takes over HTTP/JSON than over gRPC.

python -m benchmarks.serving.transports [--calls 300]

One server process has both ports. A single caller alternates between them, on open connections,
and decodes each response. A tiny model and the cache isolate the transports' cost.
"""

import http.client
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from itertools import count

import click

from askwhy import Client
from benchmarks.measurement import print_table
from tests import tiny
from tests.processes import Processes, find_free_address

_request_counter = count(1)  # Makes each tolerance unique, to bypass the cache.


def measure_milliseconds(explain: Callable[[float], object], is_cached: bool) -> float:
    tolerance = 0.02 + 1e-12 * (0 if is_cached else next(_request_counter))
    start_time = time.perf_counter()
    explain(tolerance)
    return 1000 * (time.perf_counter() - start_time)


def compare_transports(
    client: Client,
    connection: http.client.HTTPConnection,
    passage: str,
    is_cached: bool,
    call_count: int,
) -> dict[str, str]:
    def explain_over_grpc(tolerance: float) -> object:
        return client.explain(tiny.QUESTION, passage=passage, tolerance=tolerance)

    def explain_over_http(tolerance: float) -> object:
        body = {"question": tiny.QUESTION, "context": {"passage": passage}, "tolerance": tolerance}
        connection.request("POST", "/v1/explain", json.dumps(body).encode())
        return json.load(connection.getresponse())["explanation"]

    warm_up_count = 10
    samples = [
        [measure_milliseconds(call, is_cached) for call in (explain_over_grpc, explain_over_http)]
        for _ in range(warm_up_count + call_count)
    ][warm_up_count:]
    grpc_times, http_times = zip(*samples, strict=True)
    differences = [http_time - grpc_time for grpc_time, http_time in samples]
    lower, median, upper = statistics.quantiles(differences)
    return {
        "Passage, bytes": f"{len(passage):,}",
        "Result": "cached" if is_cached else "computed",
        "gRPC median, ms": f"{statistics.median(grpc_times):.2f}",
        "HTTP median, ms": f"{statistics.median(http_times):.2f}",
        "Paired difference, ms (quartiles)": f"{median:+.2f} ({lower:+.2f} to {upper:+.2f})",
    }


@click.command(help=__doc__)
@click.option("--calls", "call_count", default=300, type=click.IntRange(2), help="Calls a row.")
def main(call_count: int) -> None:
    http_address = find_free_address()
    with tempfile.TemporaryDirectory() as directory, Processes(directory) as processes:
        model = tiny.save_model("distilbert", f"{directory}/model")
        server = processes.start_server("all", "--model", model, "--http", http_address)
        with (
            Client(server.wait_until_ready().address) as client,
            closing(http.client.HTTPConnection(http_address)) as connection,
        ):
            cases = [(tiny.PASSAGE, False), (tiny.PASSAGE, True), (tiny.PASSAGE * 160, True)]
            print_table(
                [compare_transports(client, connection, *case, call_count) for case in cases]
            )


if __name__ == "__main__":
    main()
