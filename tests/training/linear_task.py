"""A task that fits y = 3x + 1. As a script, it runs askwhy with the task registered as "line"."""

import atexit
import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
import torch
from torch import nn

from askwhy import InvalidInput
from askwhy_server.cli.main import main
from askwhy_server.reference_models import NETWORKS
from askwhy_server.training.task import TrainingTask

MODULE = "askwhy_server.reference_models.line.training"


class Settings(msgspec.Struct, frozen=True):
    steps: Annotated[int, msgspec.Meta(gt=0)] = 300
    learning_rate: float = msgspec.field(default=0.1, name="rate")
    noisy: bool = False
    source: str = ""
    vectors_path: Path | None = msgspec.field(default=None, name="vectors")


PRESETS = {"small": Settings()}


class LinearTask(TrainingTask):
    clip, average, evaluation_count = 5.0, 0.9, 3

    def __init__(self, job, settings):
        super().__init__()
        self.network = nn.ModuleDict({"line": nn.Linear(1, 1), "unused": nn.Linear(1, 1)})
        self.config, self.step_count, self.settings = {"inputs": 1}, settings.steps, settings
        if "?" in job.data_path.read_text():
            raise InvalidInput(f"{job.data_path} contains a question mark")
        self.inputs = torch.tensor(np.loadtxt(job.data_path, np.float32))[:, None]
        self.register_buffer("running_loss", torch.zeros(()))

    def sample_batches(self, epoch, rng):
        order = rng.permutation(len(self.inputs)).tolist()
        return [order[start : start + 5] for start in range(0, len(order), 5)]

    def load_batch(self, keys, step, rng):
        return self.inputs[keys] + self.settings.noisy * float(rng.normal(0, 0.01))

    def forward(self, inputs, step):
        if step == int(os.environ.get("TEST_SIGNAL_STEP", -1)):
            signal.raise_signal(int(os.environ["TEST_SIGNAL_NUMBER"]))
        noisy_inputs = nn.functional.dropout(inputs, 0.1 * self.settings.noisy)
        loss = (self.network["line"](noisy_inputs) - (3 * inputs + 1)).square().mean()
        if self.settings.noisy:
            self.running_loss.lerp_(loss.detach(), 0.1)
            loss = loss / (1 + self.running_loss.item())
        return {"loss": loss, "undefined": torch.tensor(torch.nan)}

    def create_optimizer(self):
        return torch.optim.Adam(self.parameters(), self.settings.learning_rate)

    def compute_dev_metrics(self, final):
        torch.rand(1)  # Evaluation must not affect the random draws of training.
        return {"slope": self.network["line"].weight.item()}


create_task = LinearTask


def print_gloo_thread_count():
    names = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
    sys.stderr.write(f"Gloo threads at exit: {sum('gloo' in name for name in names)}\n")


if __name__ == "__main__":
    atexit.register(print_gloo_thread_count)
    NETWORKS["line"], sys.modules[MODULE] = "line", sys.modules[__name__]
    main()
