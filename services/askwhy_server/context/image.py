"""An image file as a context."""

import io
import warnings
from collections.abc import Collection, Sequence
from itertools import pairwise, product

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, ImageStat, UnidentifiedImageError

from askwhy.errors import InvalidContext
from askwhy.limits import check_image, check_size
from askwhy.v1.types_pb2 import CONTEXT_KIND_IMAGE, Box, Context, Source
from askwhy_server.context.base import BaseContext

MAX_PIXELS = 80_000_000
GRID_SIZE = 4
# Even uncompressed, an edited image of this size is within the limit on bytes.
_MAX_EDITED_SIZE = (2800, 2800)
# Pillow's other decoders are rarely needed, and some start subprocesses.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")


class ImageContext(BaseContext[Image.Image]):
    kind, name, default_metric = CONTEXT_KIND_IMAGE, "image", "vqa"

    def serialize_content(self) -> tuple[None, bytes]:
        return None, self.message.image

    def check_content(self) -> None:
        check_image(self.message.image)

    def decode(self) -> Image.Image:
        return read_image(self.message.image)

    def list_sources(self) -> list[Source]:
        """The cells of a grid, row by row."""
        xs, ys = (
            sorted({size * index // GRID_SIZE for index in range(GRID_SIZE + 1)})
            for size in self.decode().size
        )
        cells = product(pairwise(ys), pairwise(xs))
        return [Source(box=Box(left=x[0], top=y[0], right=x[1], bottom=y[1])) for y, x in cells]

    def delete_sources(
        self, sources: Sequence[Source], deleted: Collection[int]
    ) -> tuple[Context, list[Source]]:
        """Fills the regions with the image's median color, which adds no object to a background."""
        image, file = self.decode(), io.BytesIO()
        color = tuple(ImageStat.Stat(image).median)
        for box in (sources[index].box for index in deleted):
            image.paste(color, (box.left, box.top, box.right, box.bottom))
        image.thumbnail(_MAX_EDITED_SIZE)
        image.save(file, "PNG", compress_level=1)
        remaining = [source for index, source in enumerate(sources) if index not in deleted]
        return self.replace_content(Context(image=file.getvalue())), remaining


def read_image(data: bytes) -> Image.Image:
    """Decode `data` to 8-bit RGB, with EXIF orientation applied and alpha composited on white."""
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image: Image.Image = Image.open(io.BytesIO(data), formats=FORMATS)
        check_size("image", image.width * image.height, MAX_PIXELS, "pixels", InvalidContext)
        image.load()
        exif = image.getexif()
        for tag in exif.keys() - {ExifTags.Base.Orientation}:
            del exif[tag]  # Pillow would write them back, and fail on one of an unusual type.
        ImageOps.exif_transpose(image, in_place=True)
    except InvalidContext:
        raise
    except Image.DecompressionBombError:
        raise InvalidContext(f"image has more than the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise InvalidContext("image is not a JPEG, PNG, WebP, GIF, BMP or TIFF file") from None
    except (OSError, SyntaxError, IndexError, TypeError, ValueError, EOFError):
        raise InvalidContext("image is truncated or damaged") from None
    if image.mode.startswith("I;16"):  # Pillow's own conversion clips these to white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in {"I", "F"}:
        raise InvalidContext("image has 32-bit samples of unknown range; save it with 8 or 16 bits")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def resize_image(image: Image.Image, longer_side: int) -> Image.Image:
    width, height = (max(1, round(side * longer_side / max(image.size))) for side in image.size)
    return image.resize((width, height), reducing_gap=2)


def encode_jpeg(image: Image.Image, max_size: int) -> bytes:
    """Encode `image` with at most `max_size` pixels a side, and without metadata."""
    resized, buffer = resize_image(image, min(max_size, max(image.size))), io.BytesIO()
    resized.info.clear()  # Metadata can include a photo's location and date.
    resized.save(buffer, "JPEG", quality=88, subsampling=0)
    return buffer.getvalue()


def find_regions(
    points: NDArray[np.float64], size: tuple[int, int], sources: Sequence[Source]
) -> NDArray[np.int64]:
    """For `points` [point, (x, y)] from 0 to 1: 1 + the index of its source, or 0."""
    (xs, ys), regions = (points * size).T, np.zeros(len(points), np.int64)
    for number, box in enumerate((source.box for source in sources), 1):
        regions[(box.left <= xs) & (xs < box.right) & (box.top <= ys) & (ys < box.bottom)] = number
    return regions
