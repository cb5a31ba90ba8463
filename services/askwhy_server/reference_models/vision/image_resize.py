"""Resizes an image to a network's input size."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from askwhy.errors import InvalidInput
from askwhy_server.context.image import read_image

MAX_SIDE_PIXELS = 2_048


@dataclass(frozen=True)
class ImageResize:
    """The output size in pixels, and an optional center crop."""

    width: int
    height: int
    crop: float = 0.0
    """0 stretches the whole image. Any other value preserves the aspect ratio and keeps that
    central fraction: 448 / 512 resizes the shorter side to 512 and crops the central 448."""

    def __post_init__(self) -> None:
        if not all(1 <= side <= MAX_SIDE_PIXELS for side in (self.width, self.height)):
            raise InvalidInput(f"an image size must be from 1 to {MAX_SIDE_PIXELS:,} pixels")
        if not 0 <= self.crop <= 1:
            raise InvalidInput("crop must be from 0 (no cropping) to 1")

    def decode_pixels(self, data: bytes) -> NDArray[np.uint8]:
        """Decode the image file `data`, and resize it to RGB pixels [height, width, 3]."""
        image, box = read_image(data), None
        if self.crop:  # Crop first: resizing all of a very narrow image would allocate gigabytes.
            scale = self.crop * min(image.width / self.width, image.height / self.height)
            left = max(0, (image.width - scale * self.width) / 2)
            top = max(0, (image.height - scale * self.height) / 2)
            box = left, top, image.width - left, image.height - top
        return np.array(image.resize((self.width, self.height), Image.Resampling.BILINEAR, box))
