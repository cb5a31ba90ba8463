"""Times each command through each interface, on typical inputs and on inputs ten times larger.

python -m benchmarks.serving.interfaces DATA [--model M] [--work explain]...

A large input is ten concatenated passages, a table with its rows repeated ten times, or an image
with ten times the pixels. Every timed call has an uncached context. "Device utilization" is the
fraction of the gRPC call during which the server's device was executing batches.
"""

import csv
import json
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import click
from PIL import Image

from askwhy import Client, InvalidInput
from askwhy_server import local
from askwhy_server.context.kinds import get_kind
from askwhy_server.context.tables import read_table
from askwhy_server.datasets import Example
from askwhy_server.inference.config import DEFAULT_MODELS
from benchmarks.measurement import print_table, sample_examples, time_call
from tests.processes import ASKWHY, Processes

SCOPES = {"explain": "question", "explain-context": "context", "explain-both": "both"}
WORKLOADS = (*SCOPES, "attack", "evaluate", "audit")
SEED = 11


def enlarge_example(example: Example, others: Sequence[Example], directory: Path) -> Example:
    if example.passage:
        passages = [other.passage for other in others[:9]]
        return replace(example, passage=" ".join([*passages, example.passage]))
    path = Path(tempfile.mkdtemp(dir=directory), "large.csv" if example.table else "large.jpg")
    if example.table:
        table = read_table(example.load_context().table)
        with path.open("w", newline="") as csv_file:
            csv.writer(csv_file).writerows([table.columns, *list(table.rows) * 10])
        return replace(example, table=path)
    image = Image.open(example.image).convert("RGB")
    image.resize([round(side * 10**0.5) for side in image.size]).save(path)
    return replace(example, image=path)


def get_context_field(example: Example) -> tuple[str, str]:
    kind = next(name for name in ("passage", "table", "image") if getattr(example, name))
    return kind, str(getattr(example, kind))


def run_command(*arguments: object) -> None:
    result = subprocess.run([*ASKWHY, *map(str, arguments)], capture_output=True, text=True)
    if result.returncode:
        raise InvalidInput(result.stderr)


class InterfaceBenchmark:
    """A server process and a `local()` client of one model, and timings through each."""

    def __init__(
        self, model: str, stack: ExitStack, directory: Path, repeats: int, attacks: Sequence[str]
    ) -> None:
        self.model, self.directory, self.repeats, self.attacks = model, directory, repeats, attacks
        start_server = partial(
            stack.enter_context(Processes(directory)).start_server, "all", "--model", model
        )
        self.server_seconds, self.server = time_call(lambda: start_server().wait_until_ready())
        self.remote_client = stack.enter_context(Client(self.server.address))
        self.local_seconds, self.local_client = time_call(lambda: stack.enter_context(local(model)))
        self.local_seconds += time_call(self.local_client.describe)[0]

    def time_single_questions(self, workload: str, examples: Sequence[Example]) -> dict[str, str]:
        scope = SCOPES.get(workload)

        def time_client(client: Client) -> float:
            attack = partial(client.attack, attacks=self.attacks)
            call = partial(client.explain, attribute=scope) if scope else attack
            return sum(
                time_call(call, example.question, context=example.load_context())[0]
                for example in examples
            )

        row = self._time_remote(lambda: time_client(self.remote_client), len(examples))
        row["local()"] = f"{time_client(self.local_client) / len(examples):.3g}"
        kind, context = get_context_field(examples[0])
        command = ["explain", "--attribute", scope] if scope else [workload]
        arguments = (*command, examples[0].question, f"--{kind}", context, "--model", self.model)
        seconds, _ = time_call(run_command, *arguments, *self._get_attack_options(workload))
        return row | {"Command": f"{seconds:.3g}"}

    def time_cached_explain(self, example: Example) -> dict[str, str]:
        def measure_median(client: Client) -> str:
            call = partial(client.explain, example.question, context=example.load_context())
            return f"{statistics.median(time_call(call)[0] for _ in range(50)):.2g}"

        return {
            "gRPC": measure_median(self.remote_client),
            "local()": measure_median(self.local_client),
        }

    def time_dataset_command(self, workload: str, examples: Sequence[Example]) -> dict[str, str]:
        data_path = Path(tempfile.mkdtemp(dir=self.directory), "questions.jsonl")
        records = (
            dict([get_context_field(example)], question=example.question, answers=example.answers)
            for example in examples
        )
        data_path.write_text("\n".join(map(json.dumps, records)))

        def time_command(*target_options: str) -> float:
            output_options = ["--out", tempfile.mkdtemp(dir=self.directory)] * (workload == "audit")
            options = [*output_options, *target_options, *self._get_attack_options(workload)]
            return time_call(run_command, workload, data_path, *options)[0]

        row = self._time_remote(lambda: time_command("--server", self.server.address), 1)
        return row | {"Command": f"{time_command('--model', self.model):.3g}"}

    def _get_attack_options(self, workload: str) -> list[str]:
        return [f"--attack={name}" for name in self.attacks if workload in ("attack", "audit")]

    def _time_remote(self, run_workload: Callable[[], float], call_count: int) -> dict[str, str]:
        get_device_seconds = partial(self.server.get_metric, "askwhy_batch_seconds_sum")
        before, seconds = get_device_seconds(), run_workload()
        utilization = (get_device_seconds() - before) / seconds
        return {"gRPC": f"{seconds / call_count:.3g}", "Device utilization": f"{utilization:.0%}"}


def measure_workloads(
    benchmark: InterfaceBenchmark,
    workloads: Sequence[str],
    examples: list[Example],
    question_count: int,
) -> Iterator[dict[str, str]]:
    yield {
        "Workload": "start-up",
        "gRPC": f"{benchmark.server_seconds:.3g}",
        "Device utilization": "",
        "local()": f"{benchmark.local_seconds:.3g}",
    }
    uncached_examples = iter({get_context_field(example): example for example in examples}.values())
    for workload in workloads:
        for is_large in (False, True):
            name = workload + ", large" * is_large
            try:
                if workload in ("evaluate", "audit"):
                    scale = (10 if is_large else 1) * (5 if workload == "evaluate" else 1)
                    count = scale * question_count
                    row = benchmark.time_dataset_command(workload, examples[-count:])
                    yield {"Workload": f"{workload} {count}"} | row
                    continue
                inputs = [next(uncached_examples) for _ in range(benchmark.repeats)]
                inputs = [
                    enlarge_example(example, examples[::-1], benchmark.directory)
                    if is_large
                    else example
                    for example in inputs
                ]
                yield {"Workload": name} | benchmark.time_single_questions(workload, inputs)
                if name == "explain":
                    yield {"Workload": "explain, cached"} | benchmark.time_cached_explain(inputs[0])
            except InvalidInput as error:
                click.echo(f"{name}: {error}", err=True)
                yield {"Workload": name, "gRPC": "rejected"}


@click.command(help=__doc__)
@click.argument("data_path", metavar="DATA", type=Path)
@click.option("--model", help="Default: by the data's kind of context.")
@click.option(
    "--work", "workloads", type=click.Choice(WORKLOADS), multiple=True, help="Default: all."
)
@click.option("--repeats", default=3, help="The number of questions that each time averages.")
@click.option(
    "--questions",
    "question_count",
    default=10,
    help="The smaller audit's size; `evaluate` uses 5x.",
)
@click.option("--attack", "attacks", multiple=True, help="Default: all that apply.")
def main(
    data_path: Path,
    model: str | None,
    workloads: tuple[str, ...],
    repeats: int,
    question_count: int,
    attacks: tuple[str, ...],
) -> None:
    examples = sample_examples(data_path, 60 * question_count + 30 * repeats, SEED)
    model = model or DEFAULT_MODELS[get_kind(examples[0].load_context())]
    print(f"--help takes {time_call(run_command, '--help')[0]:.2f} s. Seconds for {model}:\n")
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        benchmark = InterfaceBenchmark(model, stack, directory, repeats, attacks)
        print_table(
            list(measure_workloads(benchmark, workloads or WORKLOADS, examples, question_count))
        )


if __name__ == "__main__":
    main()
