"""The optimizer step and its state: weights, their moving average, moments and the loss scale."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from askwhy_server.training.distributed import DistributedContext
from askwhy_server.training.task import Batch, TrainingTask, to_device


class Trainer:
    """Optimizes `task` on this process's device. `precision` is "auto", "float32" or "mixed"."""

    def __init__(self, task: TrainingTask, distributed: DistributedContext, precision: str) -> None:
        self._task, self._device = task.to(distributed.device).train(), distributed.device
        self._dtype = _select_dtype(task, self._device, precision)
        self._module: nn.Module = task
        if distributed.world_size > 1:
            # A batch may leave parameters unused, such as the DMN modules outside its layouts.
            self._module = nn.parallel.DistributedDataParallel(task, find_unused_parameters=True)
        self._optimizer = task.create_optimizer()
        self._peak_rates = [group["lr"] for group in self._optimizer.param_groups]
        self._scaler = torch.GradScaler(self._device.type, enabled=self._dtype == torch.float16)
        self._weights = [weight for weight in task.parameters() if weight.requires_grad]
        self._ema_weights = [weight.detach().clone() for weight in self._weights if task.ema_decay]

    def run_step(self, batch: Batch, step: int, loss_weight: float) -> Mapping[str, Tensor]:
        """Update the weights from the loss of `batch` times `loss_weight`; return its metrics."""
        task, optimizer, batch = self._task, self._optimizer, to_device(batch, self._device)
        for group, peak_rate in zip(optimizer.param_groups, self._peak_rates, strict=True):
            group["lr"] = peak_rate * task.compute_lr_multiplier(step)
        with torch.autocast(self._device.type, self._dtype, self._dtype != torch.float32):
            metrics: Mapping[str, Tensor] = self._module(batch, step)
        optimizer.zero_grad()
        self._scaler.scale(metrics["loss"] * loss_weight).backward()
        if task.max_gradient_norm:
            self._scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(self._weights, task.max_gradient_norm, foreach=True)
        self._scaler.step(optimizer)
        self._scaler.update()
        if task.ema_decay:
            # Without this warmup, a short run's average would stay near the initial weights.
            decay = min(task.ema_decay, (1 + step) / (10 + step))
            with torch.no_grad():
                torch._foreach_lerp_(self._ema_weights, list[Tensor](self._weights), 1 - decay)
        return metrics

    def has_finite_weights(self) -> bool:
        return all(weight.isfinite().all() for weight in self._weights)

    @contextmanager
    def use_inference_weights(self) -> Iterator[None]:
        """Temporarily switch to the moving average, evaluation mode and no gradients."""
        with torch.no_grad():
            self._swap_ema_weights()
            self._task.eval()
            try:
                yield
            finally:
                self._task.train()
                self._swap_ema_weights()

    def state_dict(self) -> dict[str, Tensor]:
        """Return the tensors of `resume.safetensors`. The key prefixes are part of its format."""
        state = self._task.state_dict(prefix="recipe/")
        state |= {f"average/{index}": weight for index, weight in enumerate(self._ema_weights)}
        for index, moments in self._optimizer.state_dict()["state"].items():
            state |= {f"moments/{index}/{name}": torch.as_tensor(moments[name]) for name in moments}
        for name, value in self._scaler.state_dict().items():
            state[f"scaler/{name}"] = torch.tensor(value)
        return state

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._task.load_state_dict(_select_prefix(state, "recipe/"))
        for index, weight in enumerate(self._ema_weights):
            weight.copy_(state[f"average/{index}"])
        indices = {int(key.split("/")[0]) for key in _select_prefix(state, "moments/")}
        moments = {index: _select_prefix(state, f"moments/{index}/") for index in sorted(indices)}
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": moments})
        if scaler := _select_prefix(state, "scaler/"):
            self._scaler.load_state_dict({name: value.item() for name, value in scaler.items()})

    def _swap_ema_weights(self) -> None:
        for weight, ema_weight in zip(self._weights, self._ema_weights, strict=False):
            previous_weight = weight.clone()
            weight.copy_(ema_weight)
            ema_weight.copy_(previous_weight)


def _select_dtype(task: TrainingTask, device: torch.device, precision: str) -> torch.dtype:
    if precision == "float32":
        return torch.float32
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_bfloat16 else torch.float16
    prefers_bfloat16 = task.use_cpu_bfloat16 and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if prefers_bfloat16 or precision == "mixed" else torch.float32


def _select_prefix(state: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Return the entries of `state` whose keys start with `prefix`, without that prefix."""
    return {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
