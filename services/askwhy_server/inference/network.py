"""What a backend runs: a network and its graphs.

A graph is a function from a network and a named tuple of inputs to a tuple of outputs. Most are
methods of the network. The rows of a batch are independent of each other.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from askwhy_server.inference.batch import AnyBatch

type Graph = Callable[[Any, Any], tuple[Any, ...]]


@dataclass(frozen=True)
class Padding:
    """Declares that zeros after a row's tokens change no output, which CUDA graphs require."""

    token_fields: tuple[str, ...]
    """The inputs of shape [row, token]. Outputs other than log probabilities end in that axis."""
    max_tokens: int


class PathInputs(NamedTuple):
    """Prediction rows from alpha 0 to 1, whose target is not known until they have run."""

    batch: AnyBatch
    select_target: Callable[[Any], Any]
    """Maps the last row's output to the `Row.target` of its answer."""


class Network(nn.Module, ABC):
    padding: Padding | None = None
    relative_noise = 0.3
    """Its log probability's rounding error in 16 bits, relative to a language model's."""
    vectorize_outputs = False
    """Differentiate all outputs in one vectorized pass. Faster if operations are many and small."""

    @abstractmethod
    def compute_log_probs(self, batch: AnyBatch) -> Tensor:
        """[row, output]: the log probability of the answer, and then of each further choice."""


def set_graph_name[G: Graph](name: str) -> Callable[[G], G]:
    """Set the name under which an ONNX export stores a graph."""

    def decorator(graph: G) -> G:
        vars(graph)["export_name"] = name
        return graph

    return decorator


def get_export_name(graph: Graph) -> str:
    return str(vars(graph).get("export_name", graph.__name__))


def interpolate_embeddings(baseline: Tensor, embeddings: Tensor, alphas: Tensor) -> Tensor:
    """Embeddings [row, token, hidden] at `alphas` [row, token] on the path from `baseline`.

    The derivative by an alpha is thus the token's gradient, already summed over its embedding.
    """
    return baseline + alphas[..., None] * (embeddings - baseline)


@set_graph_name("log_prob")
def score_targets(network: Network, batch: AnyBatch) -> tuple[Tensor]:
    return (network.compute_log_probs(batch),)


@set_graph_name("slopes")
def compute_gradients(network: Network, batch: AnyBatch) -> tuple[Tensor, Tensor]:
    """Log probabilities [row, output] and their gradients by the alphas [row, output, token]."""
    return compute_alpha_derivatives(
        network.compute_log_probs, batch, vectorize=network.vectorize_outputs
    )


def compute_alpha_derivatives(
    forward: Callable[[AnyBatch], Tensor],
    batch: AnyBatch,
    loss_scale: float = 1.0,
    vectorize: bool = False,
) -> tuple[Tensor, Tensor]:
    """`compute_gradients` for any `forward`. `loss_scale` prevents underflow in float16."""
    alphas = batch.alphas.detach().requires_grad_()
    with torch.enable_grad():
        log_probs = forward(batch._replace(alphas=alphas))
        totals = log_probs.sum(0) * loss_scale  # Rows are independent, so one pass serves all.
        outputs = totals.unbind()
    if vectorize:
        identity = torch.eye(len(totals), device=totals.device)
        (stacked,) = torch.autograd.grad(totals, alphas, identity, is_grads_batched=True)
        return log_probs.detach(), stacked.transpose(0, 1) / loss_scale
    gradients = [_compute_gradient(output, alphas, output is not outputs[-1]) for output in outputs]
    return log_probs.detach(), torch.stack(gradients, 1) / loss_scale


def _compute_gradient(output: Tensor, alphas: Tensor, retain_graph: bool) -> Tensor:
    """Zero if `output` does not depend on `alphas`. `askwhy doctor` detects a broken graph."""
    if not output.requires_grad:
        return torch.zeros_like(alphas)
    return torch.autograd.grad(output, alphas, retain_graph=retain_graph, materialize_grads=True)[0]
