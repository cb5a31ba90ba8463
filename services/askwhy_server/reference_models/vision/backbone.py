"""A frozen, pretrained ResNet that computes a grid of image features."""

from collections.abc import Mapping
from typing import Any, Self

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from askwhy.errors import InvalidInput
from askwhy_server.inference.telemetry import disable_telemetry

_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_CONFIG_FIELDS = (
    "embedding_size",
    "hidden_sizes",
    "depths",
    "layer_type",
    "hidden_act",
    "downsample_in_first_stage",
    "downsample_in_bottleneck",
)


class Backbone(nn.Module):
    """Maps uint8 RGB pixels [row, height, width, 3] to features [row, y, x, channel].

    Batch norms are folded into the convolutions, so training mode has no effect. Its weights are
    saved in the network's checkpoint, which is then independent of the hub model. The class name
    and its layers are part of the feature cache key.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(self, resnet: Any) -> None:
        super().__init__()
        self.architecture = {name: getattr(resnet.config, name) for name in _CONFIG_FIELDS}
        self.channels: int = resnet.config.hidden_sizes[-1]
        for layer in list(resnet.eval().modules()):
            if hasattr(layer, "normalization"):
                layer.convolution = fuse_conv_bn_eval(layer.convolution, layer.normalization)
                layer.normalization = nn.Identity()
        self.layers = nn.Sequential(resnet.embedder, *resnet.encoder.stages).requires_grad_(False)
        self.layers.to(memory_format=torch.channels_last)
        self.register_buffer("mean", 255 * torch.tensor(_IMAGENET_MEAN))
        self.register_buffer("deviation", 255 * torch.tensor(_IMAGENET_STD))

    @classmethod
    def from_pretrained(cls, source: str, stage_count: int = 4) -> Self:
        """Load the first `stage_count` stages of `source`, a hub name or a directory.

        Each stage halves the grid's sides. After the default of four, the stride is 32 pixels.
        """
        disable_telemetry()
        # transformers takes seconds to import, and serving an ONNX export does not need it.
        from transformers import AutoModelForImageClassification

        from askwhy_server.inference.adapters.model_location import load_weights, locate_model

        try:
            config = (location := locate_model(source)).config
            if config.model_type != "resnet":
                raise InvalidInput(f"it is a {config.model_type}, not a ResNet")
            if not 1 <= stage_count <= len(config.depths):
                raise InvalidInput(f"stages must be from 1 to {len(config.depths)}")
            resnet = load_weights(AutoModelForImageClassification, location).resnet
        except (OSError, ValueError, SafetensorError, InvalidInput) as error:
            cause = str(error).strip().partition("\n")[0][:200]
            raise InvalidInput(
                f"cannot use the backbone {source!r} ({cause}); name a ResNet image classifier "
                "on the hub or in a directory, such as microsoft/resnet-18"
            ) from None
        del resnet.encoder.stages[stage_count:]
        resnet.config.depths = config.depths[:stage_count]
        resnet.config.hidden_sizes = config.hidden_sizes[:stage_count]
        return cls(resnet)

    @classmethod
    def from_architecture(cls, architecture: Mapping[str, Any]) -> Self:
        """Create a backbone with uninitialized weights from the `architecture` of another."""
        from transformers import ResNetConfig, ResNetModel

        with torch.device("meta"):
            backbone = cls(ResNetModel(ResNetConfig(**architecture)))
        return backbone.to_empty(device="cpu")

    def forward(self, pixels: Tensor) -> Tensor:
        normalized = (pixels.float() - self.mean) / self.deviation
        grid: Tensor = self.layers(normalized.permute(0, 3, 1, 2))
        return grid.permute(0, 2, 3, 1)
