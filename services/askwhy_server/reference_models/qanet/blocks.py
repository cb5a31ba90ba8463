"""The encoder block: position encoding, convolutions, self-attention and a feed-forward layer.

The attribute names of submodules are weight keys in stored checkpoints, so they cannot change.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from askwhy_server.reference_models.qanet.config import ModelConfig

MASK_SCORE = -1e4
"""An attention score whose softmax weight is zero, and which is finite in float16."""


class EncoderInputs(NamedTuple):
    """The inputs that all sublayers share for one batch of sequences."""

    position_encoding: Tensor
    """[token, hidden]"""
    mask: Tensor | None
    """[row, token, 1]: 1 for tokens and 0 for padding. None if no row is padded."""
    attention_bias: Tensor | None
    """Added to the attention scores [row, head, token, token]."""


def build_encoder_inputs(states: Tensor, mask: Tensor | None, config: ModelConfig) -> EncoderInputs:
    """Build the inputs for `states` [row, token, hidden] and an optional `mask` [row, token]."""
    (_, token_count, hidden_size), device, dtype = states.shape, states.device, states.dtype
    positions = torch.arange(token_count, device=device).float()
    frequencies = 1e-4 ** (torch.arange(0, hidden_size, 2, device=device) / hidden_size)
    angles = positions[:, None] * frequencies
    encoding = (config.position_scale * torch.cat([angles.sin(), angles.cos()], 1)).to(dtype)
    bias = None
    if config.attention_range:
        ranges = config.attention_range * 4.0 ** torch.arange(config.head_count, device=device)
        bias = ((positions[:, None] - positions).abs() / -ranges[None, :, None, None]).to(dtype)
    if mask is None:
        return EncoderInputs(encoding, None, bias)
    mask = mask.to(dtype)
    mask_bias = ((1 - mask) * MASK_SCORE)[:, None, None]
    return EncoderInputs(encoding, mask[..., None], mask_bias if bias is None else bias + mask_bias)


class SeparableConvolution(nn.Module):
    """A depthwise convolution (`across`), followed by a pointwise one (`mix`)."""

    def __init__(self, size: int, kernel_size: int, activation: nn.Module) -> None:
        super().__init__()
        self.across = nn.Conv2d(
            size, size, (1, kernel_size), padding=(0, kernel_size // 2), groups=size, bias=False
        )
        self.mix, self.activation = nn.Linear(size, size), activation

    def forward(self, states: Tensor, inputs: EncoderInputs) -> Tensor:
        if inputs.mask is not None:
            states = states * inputs.mask
        # Viewing the sequence as a channels-last image of height 1 avoids a copy.
        convolved = self.across(states[:, None].permute(0, 3, 1, 2))
        output: Tensor = self.activation(self.mix(convolved.permute(0, 2, 3, 1).squeeze(1)))
        return output


class SelfAttention(nn.Module):
    def __init__(self, size: int, head_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.project, self.output = nn.Linear(size, 3 * size), nn.Linear(size, size)

    def forward(self, states: Tensor, inputs: EncoderInputs) -> Tensor:
        projections = self.project(states).unflatten(-1, (3, self.head_count, -1)).unbind(2)
        query, key, value = (projection.transpose(1, 2) for projection in projections)
        bias = inputs.attention_bias
        if query.is_cpu and query.dtype == torch.bfloat16:  # The fused kernel takes twice as long.
            scores = query * query.shape[-1] ** -0.5 @ key.mT
            attended = (scores if bias is None else scores + bias).softmax(-1) @ value
        else:
            attended = functional.scaled_dot_product_attention(query, key, value, bias)
        output: Tensor = self.output(attended.transpose(1, 2).flatten(2))
        return output


class FeedForward(nn.Module):
    def __init__(self, size: int, activation: nn.Module) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(size, size), activation, nn.Linear(size, size))

    def forward(self, states: Tensor, inputs: EncoderInputs) -> Tensor:
        output: Tensor = self.layers(states)
        return output


class Encoder(nn.Module):
    """A stack of `blocks` encoder blocks, in which every sublayer computes x + f(layernorm(x)).

    Each block has `convolutions` convolutions of size `kernel`, self-attention and a feed-forward
    layer.
    """

    def __init__(self, config: ModelConfig, blocks: int, convolutions: int, kernel: int) -> None:
        super().__init__()
        size, activation = config.hidden_size, nn.GELU() if config.use_gelu else nn.ReLU()
        self.sublayers = nn.ModuleList()
        for _ in range(blocks):
            for _ in range(convolutions):
                self.sublayers.append(SeparableConvolution(size, kernel, activation))
            self.sublayers.append(SelfAttention(size, config.head_count))
            self.sublayers.append(FeedForward(size, activation))
        self.norms = nn.ModuleList(nn.LayerNorm(size) for _ in self.sublayers)
        self.dropout = nn.Dropout(config.dropout)
        self.sublayers_per_block, self.layer_dropout = convolutions + 2, config.layer_dropout

    def forward(self, states: Tensor, inputs: EncoderInputs) -> Tensor:
        for index, (norm, sublayer) in enumerate(zip(self.norms, self.sublayers, strict=True)):
            if index % self.sublayers_per_block == 0:
                states = states + inputs.position_encoding
            update = self.dropout(sublayer(norm(states), inputs))
            if self.training and self.layer_dropout:
                # Stochastic depth is per row, so every weight has a gradient in every process.
                drop_rate = self.layer_dropout * (index + 1) / len(self.sublayers)
                update = update * functional.dropout(update.new_ones(len(update), 1, 1), drop_rate)
            states = states + update
        return states
