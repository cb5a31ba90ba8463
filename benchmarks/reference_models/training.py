"""Times `askwhy train` with the small preset: startup time, step time and peak memory.

python -m benchmarks.reference_models.training --run NETWORK DATA [--run ...] [--steps 30]

Each run is a new process with an empty feature cache, and is interrupted after --steps steps.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

_WARMUP_STEPS = 5


def run_timed_training(step_count: int) -> None:
    """Run `askwhy` for `step_count` steps; print their start and end times and the peak memory."""
    from askwhy_server.cli.main import main as askwhy
    from askwhy_server.training.trainer import Trainer

    run_step, times = Trainer.run_step, []

    def run_timed_step(*arguments):
        start, metrics = time.monotonic(), run_step(*arguments)
        times.append((start, time.monotonic()))
        if len(times) == step_count:
            from benchmarks.measurement import get_memory_megabytes

            print(json.dumps([times, get_memory_megabytes("VmHWM")]))
            signal.raise_signal(signal.SIGINT)
        return metrics

    Trainer.run_step = run_timed_step
    askwhy()


def measure_training(network: str, data: Path, step_count: int) -> dict[str, str]:
    program = (
        "from benchmarks.reference_models.training import run_timed_training; "
        f"run_timed_training({step_count})"
    )
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-c", program, "train", network, data, "--out", directory]
        launch_time = time.monotonic()
        process = subprocess.run(
            [*command, "--device", "cpu"],
            env=os.environ | {"ASKWHY_CACHE": directory},
            capture_output=True,
            text=True,
        )
    if process.returncode != 130:
        cause = process.stderr[-500:]
        raise click.ClickException(f"{network} did not reach step {step_count}: {cause}")
    times, peak_megabytes = json.loads(process.stdout)
    # Measured between step ends, to include data loading, evaluation and checkpointing.
    measured, seconds = times[_WARMUP_STEPS:], times[-1][1] - times[_WARMUP_STEPS - 1][1]
    return {
        "Startup (s)": f"{times[0][0] - launch_time:.1f}",
        "Step (s)": f"{seconds / len(measured):.3f}",
        "Time in optimizer steps": f"{sum(end - start for start, end in measured) / seconds:.0%}",
        "Peak memory (MB)": f"{peak_megabytes:,.0f}",
    }


@click.command(help=__doc__)
@click.option("--run", "runs", type=(str, Path), multiple=True, required=True)
@click.option("--steps", default=30, type=click.IntRange(_WARMUP_STEPS + 1))
def main(runs: tuple[tuple[str, Path], ...], steps: int) -> None:
    from askwhy_server.datasets import read_dataset
    from benchmarks.measurement import print_table

    print_table(
        [
            {"Network": network, "Questions": f"{len(read_dataset(data).examples):,}"}
            | measure_training(network, data, steps)
            for network, data in runs
        ]
    )


if __name__ == "__main__":
    main()
