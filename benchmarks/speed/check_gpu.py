"""Run the CUDA tests and the speed benchmarks on the first GPU, and write one Markdown file.

With a model directory it needs no network. The exit status is 1 if any stage fails.
"""

import platform
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

import click
import torch

from benchmarks.measurement import DEFAULT_MODEL

ROOT = Path(__file__).parents[2]
_TEST_PATHS = ("tests/inference/backends/test_cuda.py", "tests/training/test_loop.py")
_DEFAULT_DATA_PATH = ROOT / "examples/questions.csv"
_MAX_LOG_CHARACTERS = 20_000


def run_module(title: str, arguments: list[str]) -> tuple[bool, str]:
    """Run `python -m ARGUMENTS`. Return whether it succeeded, and its section of the result."""
    start_time = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log_file:
        command = [sys.executable, "-u", "-m", *arguments]
        process = subprocess.run(command, cwd=ROOT, stdout=log_file, stderr=subprocess.STDOUT)
        log_file.seek(0)
        log = log_file.read()[-_MAX_LOG_CHARACTERS:]
    outcome = "failed" if process.returncode else "passed"
    heading = f"## {title}: {outcome} in {time.perf_counter() - start_time:.0f} s"
    return not process.returncode, f"{heading}\n\n```\n{log.strip()}\n```\n\n"


@click.command(help=__doc__)
@click.option("--model", default=DEFAULT_MODEL, help="An extractive model or its directory.")
@click.option("--data", "data_path", type=Path, default=_DEFAULT_DATA_PATH, help="A dataset file.")
@click.option("--out", "output_path", type=Path, default="gpu-results.md")
def main(model: str, data_path: Path, output_path: Path) -> None:
    if not torch.cuda.is_available():
        raise click.ClickException(f"torch {torch.__version__} finds no CUDA device")
    report = (
        f"# {torch.cuda.get_device_name()}\n\nPython {platform.python_version()}, "
        f"torch {torch.__version__}, transformers {version('transformers')}\n\n"
    )
    speed_options = ["--model", model, "--device", "cuda", "--timed", "12"]
    stages = {
        "CUDA tests": ["pytest", "-q", "-ra", "--tb=short", "-m", "cuda", *_TEST_PATHS],
        "Speed": ["benchmarks.speed", str(data_path.resolve()), *speed_options],
        "Llama shapes": ["benchmarks.speed.llama_shapes"],
    }
    has_failed = False
    for title, arguments in stages.items():
        has_passed, section = run_module(title, arguments)
        has_failed |= not has_passed
        report += section
        output_path.write_text(report)  # After each stage, in case the job is preempted.
        click.echo(section)
    click.echo(f"Result: {output_path.resolve()}")
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
