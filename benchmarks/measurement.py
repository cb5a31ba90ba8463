"""Example sampling, timing, memory measurement and Markdown tables for the benchmarks."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from askwhy.v1.types_pb2 import CONTEXT_KIND_PASSAGE
from askwhy_server.datasets import Example, read_dataset
from askwhy_server.inference.config import DEFAULT_MODELS

DEFAULT_MODEL = DEFAULT_MODELS[CONTEXT_KIND_PASSAGE]


def sample_examples(
    data_path: Path, limit: int, seed: int, max_characters: int | None = None
) -> list[Example]:
    """Sample `limit` examples, excluding passages longer than `max_characters` if it is set."""
    dataset = read_dataset(data_path)
    examples = [
        example
        for example in dataset.examples
        if not max_characters or len(example.passage or "") <= max_characters
    ]
    return replace(dataset, examples=examples).sample(limit, seed)


def time_call(function: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[float, Any]:
    """Call `function`, and return its wall time in seconds and its result."""
    start_time = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - start_time, result


def get_memory_megabytes(field: str, pid: int | str = "self") -> float:
    """Return `field` of /proc/`pid`/status: VmRSS is current resident memory, VmHWM the peak."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def format_markdown_table(rows: Sequence[Mapping[str, object]]) -> str:
    """Format `rows` as a table whose columns are their keys, in order of first occurrence."""
    columns = list(dict.fromkeys(name for row in rows for name in row))
    lines = [
        columns,
        ["---"] * len(columns),
        *([row.get(name, "") for name in columns] for row in rows),
    ]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def print_table(rows: Sequence[Mapping[str, object]]) -> str:
    """Print `rows` as a Markdown table, and return that text."""
    print(text := format_markdown_table(rows), flush=True)
    return text
