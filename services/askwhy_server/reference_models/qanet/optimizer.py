"""One optimizer that applies Muon to weight matrices and AdamW to the other parameters."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.95
# The published quintic iteration, which brings every singular value near 1.
_NEWTON_SCHULZ_COEFFICIENTS, _NEWTON_SCHULZ_STEPS = (3.4445, -4.775, 2.0315), 5


class MuonAndAdamW(torch.optim.AdamW):
    """Updates `matrices` by Muon with `weight_decay`, and `others` by AdamW without decay.

    Unlike `torch.optim.Muon`, it accepts convolution kernels and batches matrices of equal shape.
    """

    def __init__(
        self, matrices: Sequence[Tensor], others: Sequence[Tensor], lr: float, weight_decay: float
    ) -> None:
        adamw_group: dict[str, Any] = {"params": others, "weight_decay": 0.0}
        groups = [adamw_group, {"params": matrices}]
        super().__init__(groups, lr, (0.9, 0.98), 1e-7, weight_decay, foreach=True)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        group = self.param_groups[1]
        gradients_by_shape: defaultdict[torch.Size, dict[Tensor, Tensor]] = defaultdict(dict)
        for weight in (weight for weight in group["params"] if weight.grad is not None):
            state = self.state[weight]
            if not state:
                state.update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
            momentum = state["momentum"].lerp_(weight.grad, 1 - _MOMENTUM)
            nesterov_gradient = weight.grad.lerp(momentum, _MOMENTUM)
            gradients_by_shape[weight.shape][weight] = nesterov_gradient.flatten(1)
            weight.grad = None  # AdamW skips parameters without a gradient.
        for gradients in gradients_by_shape.values():
            updates = _orthogonalize_matrices(torch.stack(list(gradients.values())))
            scale = 0.2 * max(updates.shape[1:]) ** 0.5  # Matches the RMS of an AdamW update.
            for weight, update in zip(gradients, updates, strict=True):
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(update.reshape(weight.shape), alpha=group["lr"] * scale)
        super().step()


def _orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Apply the Newton-Schulz iteration, in bfloat16, to `matrices` [matrix, row, column]."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalize_matrices(matrices.mT).mT
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    x: Tensor = (matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(1e-7)).bfloat16()
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
