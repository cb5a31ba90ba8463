"""Matrix products in 16 bits. Softmax, norms, sums and residuals stay in float32."""

import torch
from torch import Tensor, nn

from askwhy_server.inference.batch import AnyBatch
from askwhy_server.inference.network import Network, compute_alpha_derivatives

HALF_DTYPES = torch.float16, torch.bfloat16
# In nats, of answers of up to 32 tokens from SmolLM2-135M, with rounding simulated.
LOG_PROB_NOISE = {torch.float16: 0.01, torch.bfloat16: 0.1}
# Gradient elements are near 1e-5, where float16 has few significant digits. This scale still
# leaves headroom for the path's peak. A row that overflows is retried.
LOSS_SCALE = 64.0
# A span head is cheap, and rounding its logits would directly change the probability.
_HEAD_OUTPUTS = 2


class Float32Linear(nn.Linear):
    """A layer that autocast does not apply to."""

    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast(input.device.type, enabled=False):
            return super().forward(input.float())


def exempt_span_head(network: nn.Module) -> None:
    for module in network.modules():
        if type(module) is nn.Linear and module.out_features <= _HEAD_OUTPUTS:
            module.__class__ = Float32Linear


def create_autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Without autocast's cache of weights, which a CUDA graph cannot use."""
    return torch.autocast(device.type, dtype, cache_enabled=False)


def compute_half_gradients(
    network: Network,
    batch: AnyBatch,
    dtype: torch.dtype = torch.float16,
    loss_scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The backward pass follows the forward pass's types. `loss_scale` defaults to `LOSS_SCALE`."""
    forward = create_autocast(batch.alphas.device, dtype)(network.compute_log_probs)
    return compute_alpha_derivatives(forward, batch, loss_scale or LOSS_SCALE)


def find_overflowed_rows(log_probs: Tensor, gradients: Tensor) -> Tensor:
    """[row]: true where an output of `compute_gradients` is not finite."""
    return ~(log_probs.isfinite().all(1) & gradients.isfinite().all((1, 2)))
