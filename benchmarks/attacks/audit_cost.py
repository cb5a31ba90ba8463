"""Measures the CPU time and peak memory of an audit (docs/performance.md).

python -m benchmarks.attacks.audit_cost DATA --limit 100
"""

import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import click

from askwhy import Client
from askwhy_server.datasets import read_dataset
from askwhy_server.inference.config import ModelSettings
from askwhy_server.server.config import ServerSettings
from askwhy_server.server.local import serve_in_background
from benchmarks.measurement import DEFAULT_MODEL, get_memory_megabytes, print_table, time_call


def _measure_peak_memory(command: Sequence[str | Path]) -> float:
    """Run `command` and return its peak RSS in MB. ru_maxrss would include the forked parent."""
    peak = 0.0
    with subprocess.Popen(command, stdout=sys.stderr) as process:
        while process.poll() is None:
            time.sleep(0.05)
            with suppress(StopIteration):  # The process exited after poll().
                peak = get_memory_megabytes("VmHWM", process.pid)
    if process.returncode:
        raise click.ClickException(f"the audit exited with status {process.returncode}")
    return peak


@click.command()
@click.argument("data", type=click.Path(path_type=Path))
@click.option("--model", default=DEFAULT_MODEL)
@click.option("--limit", "limits", type=int, multiple=True, default=[100])
def main(data: Path, model: str, limits: Sequence[int]) -> None:
    """Print a default audit's CPU time, as a multiple of one prediction's, and its peak memory.

    CPU time is less sensitive than wall time to other load on the machine.
    """

    def get_cpu_seconds() -> float:
        return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    rows, dataset = [], read_dataset(data)
    for limit in sorted(limits):
        with (
            serve_in_background(ServerSettings(model=ModelSettings(model))) as server,
            Client(server.address) as client,
            tempfile.TemporaryDirectory() as output_directory,
        ):
            start_seconds = get_cpu_seconds()
            for example in dataset.sample(limit, 0):
                client.predict(example.question, context=example.load_context())
            prediction_seconds = get_cpu_seconds() - start_seconds
            command = [sys.executable, "-m", "askwhy_server", "audit", data]
            command += ["--out", output_directory, "--limit", str(limit)]
            command += ["--server", server.address]
            seconds, peak = time_call(_measure_peak_memory, command)
            audit_seconds = get_cpu_seconds() - start_seconds - prediction_seconds
        rows.append(
            {
                "Questions": limit,
                "Prediction equivalents/question": f"{audit_seconds / prediction_seconds:.0f}",
                "CPU seconds": f"{audit_seconds:.0f}",
                "Wall seconds": f"{seconds:.0f}",
                "Audit peak MB": round(peak),
                "Server peak MB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
            }
        )
    print_table(rows)


if __name__ == "__main__":
    main()
