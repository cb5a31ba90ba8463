"""Encodes an image as a grid of cells. The encoding does not depend on the question.

The attribute names of submodules and buffers are released weight keys, and cannot be renamed.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, linalg, nn
from torch.nn.functional import avg_pool2d, layer_norm, max_pool2d

from askwhy_server.reference_models.dmn.config import ModelConfig

_INITIAL_OBJECT_COUNT = 6
_MOMENTUM = 0.02
_RIDGE = 0.05
"""The term that whitening adds to each variance, as a fraction of the mean variance."""


class ImageEncoding(NamedTuple):
    """The encoded grid cells of a batch of images, in row-major order."""

    features: Tensor
    """[image, cell, module_width]: the input of `find`."""
    attributes: Tensor
    """[image, cell, attribute_size]: the input of `describe` and of similarity scores."""
    mass: Tensor
    """[image, cell]: the fraction of an object in each cell. `count` trains it to sum to 1."""
    positions: Tensor
    """[image, cell, 2]: the position of the cell's object, in cells from the image center."""
    grid_size: tuple[int, int]
    """The grid's height and width."""


class Stem(nn.Module):
    """Maps uint8 pixels [image, height, width, 3] to features [image, y, x, channel].

    The stride is 12 pixels and the receptive field 30, which covers about one object. Max-pooled
    color and texture features make the output invariant to the object's position in its cell.
    """

    channels = 24 + 40 + 80

    def __init__(self) -> None:
        super().__init__()
        self.colours, self.edges = _create_conv(3, 24, 1, 1), _create_conv(3, 24, 3, 3)
        self.textures, self.shapes = _create_conv(24, 40, 4, 2), _create_conv(40, 80, 4, 2)

    def forward(self, images: Tensor) -> Tensor:
        pixels = images.float() / 64 - 0.5
        if self.training:  # Augment with blur, since resizing blurs a user's image.
            blur = (torch.rand(len(pixels), 1, 1, 1, device=pixels.device) - 0.3).clamp(0) / 3
            for axis in (1, 2):
                pixels = pixels + blur * (pixels.roll(1, axis) + pixels.roll(-1, axis) - 2 * pixels)
        pixels = pixels.permute(0, 3, 1, 2)
        colors, textures = self.colours(avg_pool2d(pixels, 3)), self.textures(self.edges(pixels))
        branches = max_pool2d(colors, 4), max_pool2d(textures, 2), self.shapes(textures)
        return torch.cat(branches, 1).permute(0, 2, 3, 1)


class Whitening(nn.Module):
    """Decorrelates cell features, with statistics that are weighted by object mass.

    Without whitening, a few high-variance directions such as objectness dominate color and shape,
    and accuracy plateaus at that of the question-only baseline.
    """

    def __init__(self, feature_size: int) -> None:
        super().__init__()
        self.frozen = False
        """True uses the running statistics in training too, which removes the batch noise."""
        self.mean: Tensor = nn.Buffer(torch.zeros(feature_size))
        self.covariance: Tensor = nn.Buffer(torch.eye(feature_size))

    def forward(self, features: Tensor, mass: Tensor) -> Tensor:
        """Whiten `features` [cell, feature_size], given each cell's `mass` [cell]."""
        mean, covariance = self.mean, self.covariance
        if self.training and not self.frozen:
            weights = (mass.detach() + 1e-6)[:, None]
            weights = weights / weights.sum()
            mean = (weights * features).sum(0)
            covariance = (weights * (features - mean)).T @ (features - mean)
            self.mean.lerp_(mean.detach(), _MOMENTUM)
            self.covariance.lerp_(covariance.detach(), _MOMENTUM)
        ridge = (_RIDGE * covariance.diag().mean() + 1e-6).expand_as(mean).diag()
        factor = linalg.cholesky_ex(covariance + ridge, upper=True).L
        output: Tensor = linalg.solve_triangular(factor, features - mean, upper=True, left=False)
        return output


class ImageEncoder(nn.Module):
    def __init__(self, config: ModelConfig, backbone_channels: int | None) -> None:
        """If `backbone_channels` is None, the inputs are pixels and pass through a `Stem`."""
        super().__init__()
        self.stem = Stem() if backbone_channels is None else None
        feature_size, channels = config.module_width, (backbone_channels or Stem.channels) + 2
        self.dropout = nn.Dropout(config.dropout)
        self.deeper = nn.Sequential(nn.Linear(channels, 2 * feature_size), nn.SiLU())
        self.features = nn.Linear(channels + 2 * feature_size, feature_size, bias=False)
        self.whitening = Whitening(feature_size)
        self.traits = nn.Linear(feature_size, config.attribute_size, bias=False)
        self.geometry = nn.Linear(channels + 2 * feature_size, 3)
        nn.init.zeros_(self.geometry.weight)

    def forward(self, images: Tensor) -> ImageEncoding:
        """Encode `images` [image, height, width, channel]: uint8 pixels or backbone features."""
        grid = self.stem(images) if self.stem else layer_norm(images.float(), images.shape[-1:])
        image_count, height, width, _ = grid.shape
        axes = [torch.arange(size, device=grid.device) - (size - 1) / 2 for size in (height, width)]
        centers = torch.cartesian_prod(*axes).expand(image_count, -1, -1)
        coordinates = (centers / max(height, width)).to(grid.dtype)
        cells = torch.cat([self.dropout(grid.flatten(1, 2)), coordinates], -1)
        cells = torch.cat([cells, self.deeper(cells)], -1)
        raw, geometry = self.features(cells).float(), self.geometry(cells).float() / 2
        with torch.autocast(grid.device.type, enabled=False):
            mass = (geometry[..., 0] + math.log(_INITIAL_OBJECT_COUNT / (height * width))).sigmoid()
            features = self.whitening(raw.flatten(0, 1), mass.flatten()).contiguous().view_as(raw)
            positions = centers + geometry[..., 1:]
            return ImageEncoding(features, self.traits(features), mass, positions, (height, width))


def _create_conv(in_channels: int, out_channels: int, kernel: int, stride: int) -> nn.Module:
    conv = nn.Conv2d(in_channels, out_channels, kernel, stride, (kernel - stride) // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels), nn.ReLU())
