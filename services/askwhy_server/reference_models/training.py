"""Looks up a reference network's presets and training task by the network's name."""

from collections.abc import Sequence
from typing import Any

from askwhy.errors import InvalidInput
from askwhy_server.reference_models import import_network_module
from askwhy_server.training.loop import StepCallback, run_training
from askwhy_server.training.run_directory import RunRecord
from askwhy_server.training.settings import apply_overrides
from askwhy_server.training.task import TrainingJob


def resolve_settings(network: str, preset: str, overrides: Sequence[str]) -> Any:
    """Return the settings `preset` of `network`, with `overrides` (each NAME=VALUE) applied."""
    presets = import_network_module(network, "training").PRESETS
    if preset not in presets:
        raise InvalidInput(f"{network} has no preset {preset!r}; use {' or '.join(presets)}")
    return apply_overrides(presets[preset], overrides)


def train_network(
    network: str,
    job: TrainingJob,
    settings: object,
    device: str = "auto",
    precision: str = "auto",
    on_step: StepCallback = lambda _: None,
) -> RunRecord | None:
    """Call `run_training`, which documents the parameters, with the task of `network`."""
    create_task = import_network_module(network, "training").create_task
    return run_training(network, create_task, job, settings, device, precision, on_step)
