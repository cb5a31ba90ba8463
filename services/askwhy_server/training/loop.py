"""The training loop: seeded, resumable, and data-parallel under torchrun."""

import signal
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from askwhy.errors import InvalidInput
from askwhy_server.inference.backends.memory import retain_freed_memory
from askwhy_server.storage.checkpoint import WEIGHTS_FILENAME, Checkpoint, is_checkpoint
from askwhy_server.storage.digests import compute_file_digest
from askwhy_server.training.dataloader import create_dataloader
from askwhy_server.training.distributed import DistributedContext, join_process_group
from askwhy_server.training.run_directory import RunRecord, acquire_lock, open_run, save_run
from askwhy_server.training.settings import serialize_settings
from askwhy_server.training.task import TrainingJob, TrainingTask
from askwhy_server.training.trainer import Trainer
from askwhy_server.training.weights import load_weights

SAVE_INTERVAL_SECONDS = 60.0

type TaskFactory = Callable[[TrainingJob, Any], TrainingTask]
type StepCallback = Callable[[RunRecord], None]


def run_training(
    network: str,
    create_task: TaskFactory,
    job: TrainingJob,
    settings: object,
    device: str = "auto",
    precision: str = "auto",
    on_step: StepCallback = lambda _: None,
) -> RunRecord | None:
    """Train `create_task(job, settings)` into the job's output directory, or resume that run.

    `network` is the name stored in the checkpoint. `device` is "auto", "cpu", "cuda" or "cuda:N",
    and `precision` is "auto", "float32" or "mixed". The main process calls `on_step` after each
    step and returns the record, which is unfinished after a signal. Other ranks return None.
    """
    with join_process_group(device) as distributed, ExitStack() as stack:

        def lock_and_open_run() -> tuple[RunRecord, dict[str, Tensor]]:
            identity = _build_identity(network, job, settings)
            stack.enter_context(acquire_lock(job.output_directory))
            return open_run(job.output_directory, identity)

        record, state = distributed.broadcast_result(lock_and_open_run)
        log = job.log if distributed.is_main_process else lambda _: None
        if state or not record.is_finished:
            job = replace(job, device=distributed.device, log=log)
            task = distributed.run_in_stages(lambda: _build_task(create_task, job, settings))
            retain_freed_memory()
            record.steps = task.step_count
            _TrainingLoop(network, task, job, record, distributed, precision).run(state, on_step)
        else:
            log(
                f"The run in {job.output_directory} had already finished; "
                "to train again, give a new --out"
            )
        return record if distributed.is_main_process else None


def _build_identity(network: str, job: TrainingJob, settings: object) -> dict[str, Any]:
    """Return everything that determines the result. A resumed run must have the same values."""
    identity: dict[str, Any] = {"network": network, "seed": job.seed}
    initial_weights = (
        job.initial_checkpoint.directory / WEIGHTS_FILENAME if job.initial_checkpoint else None
    )
    for name, path in (
        ("data", job.data_path),
        ("--dev", job.dev_path),
        ("--from", initial_weights),
    ):
        try:
            identity[f"{name} digest"] = compute_file_digest(path) if path else None
        except OSError as error:
            raise InvalidInput(f"cannot read {path}: {error.strerror}") from None
    # Parent directories do not affect the result, and must not leak into a shared checkpoint.
    for name, value in serialize_settings(settings, lambda path: path.name).items():
        identity[name] = Path(value).name if Path(str(value)).is_absolute() else value
    return identity


def _build_task(create_task: TaskFactory, job: TrainingJob, settings: object) -> TrainingTask:
    torch.manual_seed(job.seed)
    task = create_task(job, settings)
    if task.step_count < 1:
        raise InvalidInput("these settings give no training step; increase steps or epochs")
    if job.initial_checkpoint:
        load_weights(job.initial_checkpoint, task.network)
    return task


class _TrainingLoop:
    def __init__(
        self,
        network: str,
        task: TrainingTask,
        job: TrainingJob,
        record: RunRecord,
        distributed: DistributedContext,
        precision: str,
    ) -> None:
        self._task, self._job, self._record, self._distributed = task, job, record, distributed
        self._checkpoint = Checkpoint(
            job.output_directory, network, serialize_settings(task.config)
        )
        self._trainer = Trainer(task, distributed, precision)
        self._save_time, self._save_cpu_time = time.monotonic(), time.process_time()
        self._metrics: defaultdict[str, list[Tensor]] = defaultdict(list)

    def run(self, state: dict[str, Tensor], on_step: StepCallback) -> None:
        """Restore `state` unless it is empty, and train until the last step or a signal."""
        task, job, record, distributed = self._task, self._job, self._record, self._distributed
        if state:
            # A change in a sidecar file, such as the annotations, changes the vocabularies.
            if (
                is_checkpoint(job.output_directory)
                and Checkpoint.open(job.output_directory) != self._checkpoint
            ):
                raise InvalidInput(
                    f"the data has changed since the run in {job.output_directory} started; "
                    "give a new --out"
                )
            self._trainer.load_state_dict(state)
            job.log(f"Resuming at step {record.step:,}")
        count = task.evaluation_count
        evaluation_steps = {record.steps * (index + 1) // count for index in range(count)}
        dataloader = create_dataloader(task, job.seed, record.step, distributed)
        with _catch_stop_signals(distributed) as stop_event:
            for step, batch, loss_weight in dataloader:
                _seed_step(job.seed, step, distributed)
                metrics = self._trainer.run_step(batch, step, loss_weight)
                record.step = step + 1
                if not distributed.is_main_process:
                    continue
                for name, value in metrics.items():
                    self._metrics[name].append(value.detach().float())
                if should_evaluate := record.step in evaluation_steps:
                    self._evaluate_network()
                on_step(record)
                if stop_event.is_set() or record.is_finished:
                    break
                if should_evaluate or time.monotonic() - self._save_time > SAVE_INTERVAL_SECONDS:
                    self._save_checkpoint()
            if distributed.is_main_process:
                self._save_checkpoint()
        distributed.broadcast_result(lambda: None)  # A barrier: no rank exits before the save.

    def _evaluate_network(self) -> None:
        record, metrics = self._record, self._metrics
        self._check_divergence()
        with self._trainer.use_inference_weights():
            dev = {
                name: float(value)
                for name, value in self._task.compute_dev_metrics(record.is_finished).items()
            }
        means = {name: torch.stack(values).nanmean().item() for name, values in metrics.items()}
        metrics.clear()
        record.history.append({"step": record.step, "training": means, "dev": dev})
        labeled = means | {f"dev {name}": value for name, value in dev.items()}
        summary = ", ".join(f"{name} {value:.4g}" for name, value in labeled.items())
        self._job.log(f"Step {record.step:,}: {summary}")

    def _save_checkpoint(self) -> None:
        self._check_divergence()
        now, cpu_time = time.monotonic(), time.process_time()
        self._record.seconds += now - self._save_time
        self._record.cpu_seconds += cpu_time - self._save_cpu_time
        self._save_time, self._save_cpu_time = now, cpu_time
        weights: dict[str, Tensor] = {}
        with self._trainer.use_inference_weights():
            for key, weight in self._task.network.state_dict().items():
                use_float16 = self._task.save_float16 and weight.dtype == torch.float32
                weights[key] = weight.half() if use_float16 else weight.clone()
        save_run(self._checkpoint, weights, self._record, self._trainer.state_dict())

    def _check_divergence(self) -> None:
        if not self._trainer.has_finite_weights():
            raise InvalidInput(
                f"training diverged by step {self._record.step:,}; the last saved checkpoint is "
                "kept. Train again with a lower --set rate, or with --precision float32"
            )


def _seed_step(seed: int, step: int, distributed: DistributedContext) -> None:
    step_seed = int(np.random.SeedSequence([seed, 2, step, distributed.rank]).generate_state(1)[0])
    torch.default_generator.manual_seed(step_seed)
    if distributed.device.type == "cuda":
        torch.cuda.default_generators[distributed.device.index].manual_seed(step_seed)


@contextmanager
def _catch_stop_signals(distributed: DistributedContext) -> Iterator[threading.Event]:
    """Yield an event that SIGINT and SIGTERM set. With several ranks, signals are not caught."""
    stop_event = threading.Event()
    with ExitStack() as stack:
        if distributed.world_size == 1 and threading.current_thread() is threading.main_thread():
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                previous_handler = signal.signal(signal_number, lambda *_: stop_event.set())
                stack.callback(signal.signal, signal_number, previous_handler)
        yield stop_event
