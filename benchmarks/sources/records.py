"""Stores ContextCite's scores and the results of real deletions, which take minutes a question.

A record holds numbers and digests, and no text of the data set.
"""

import hashlib
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.sources.stock import StockTask

FORMAT_VERSION = 1


class TaskRecord:
    """The results of `task`, computed on first use and then read from `directory`."""

    def __init__(self, directory: Path, task: StockTask) -> None:
        inputs = [FORMAT_VERSION, task.question, task.context, task.num_sources, task.answer_ids]
        self.digest = hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:16]
        self.task, self._path = task, directory / f"{self.digest}.json"
        self._values: dict[str, Any] = {"format": FORMAT_VERSION}
        if self._path.exists():
            self._values = json.loads(self._path.read_text())

    def get_context_cite_scores(self) -> np.ndarray:
        if "context_cite" not in self._values:
            self.save_context_cite_scores(self.task.run_context_cite())
        return np.array(self._values["context_cite"])

    def save_context_cite_scores(self, scores: np.ndarray) -> None:
        self._save_value("context_cite", scores.astype(float).round(4).tolist())

    def get_log_prob(self, deleted: Collection[int]) -> float:
        key = f"without {sum(1 << int(index) for index in deleted):x}"
        if key not in self._values:
            self._save_value(key, round(self.task.score_answer(deleted), 4))
        return float(self._values[key])

    def _save_value(self, key: str, value: object) -> None:
        self._values[key] = value
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.write_text(json.dumps(self._values, separators=(",", ":")) + "\n")
