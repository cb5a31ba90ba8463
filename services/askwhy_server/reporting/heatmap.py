"""Overlays an attention map on its image."""

import numpy as np
from PIL import Image, ImageEnhance

from askwhy.v1.types_pb2 import AttentionMap

_BACKGROUND_BRIGHTNESS = 0.45
_HIGHLIGHT_COLOR, _HIGHLIGHT_ALPHA = (255, 214, 64), 0.5


def create_mask(attention: AttentionMap, size: tuple[int, int]) -> Image.Image:
    """Scale `attention` to a grayscale image of `size` (width, height).

    It uses a box filter, because interpolation would imply a higher resolution than the map has.
    """
    values = np.clip(attention.values[:], 0, 1).reshape(attention.height, attention.width)
    mask = Image.fromarray((255 * values).round().astype(np.uint8))
    return mask.resize(size, Image.Resampling.BOX)


def overlay_attention(image: Image.Image, attention: AttentionMap) -> Image.Image:
    """Return `image`, highlighted where `attention` is high and darkened elsewhere."""
    highlight = Image.blend(image, Image.new("RGB", image.size, _HIGHLIGHT_COLOR), _HIGHLIGHT_ALPHA)
    background = ImageEnhance.Brightness(image).enhance(_BACKGROUND_BRIGHTNESS)
    return Image.composite(highlight, background, create_mask(attention, image.size))
