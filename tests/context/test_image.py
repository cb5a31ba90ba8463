import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from askwhy import InvalidInput
from askwhy_server.context.image import read_image
from tests.tiny import draw_image


def encode_image(image, format, **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def create_test_image():
    """Return a white 64 x 32 image whose top left quadrant is red."""
    image = Image.new("RGB", (64, 32), "white")
    image.paste((255, 0, 0), (0, 0, 32, 16))
    return image


def compute_pixel_error(data, expected_image):
    """Return the mean absolute difference between the decoded `data` and `expected_image`."""
    expected_pixels = np.asarray(expected_image.convert("RGB"))
    return np.abs(np.asarray(read_image(data), int) - expected_pixels).mean()


@pytest.mark.parametrize(
    ("format", "mode"),
    [
        *[(format, "RGB") for format in ("JPEG", "PNG", "WEBP", "BMP", "TIFF")],
        *[("PNG", mode) for mode in ("P", "RGBA", "L", "LA")],
        *[("JPEG", "CMYK"), ("JPEG", "L"), ("TIFF", "CMYK"), ("GIF", "P")],
    ],
)
def test_supported_formats_and_modes_decode_to_the_same_pixels(format, mode):
    image = create_test_image().convert(mode)
    assert compute_pixel_error(encode_image(image, format), image) < 4


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_16_bit_samples_are_scaled_instead_of_clipped(format):
    grayscale_image = create_test_image().convert("L")
    data = encode_image(Image.fromarray(np.asarray(grayscale_image, np.uint16) * 257), format)
    assert compute_pixel_error(data, grayscale_image) == 0


def test_transparent_pixels_are_composited_on_white():
    image = Image.new("RGBA", (64, 32), (0, 0, 0, 0))
    image.paste((255, 0, 0, 255), (0, 0, 32, 16))
    assert compute_pixel_error(encode_image(image, "PNG"), create_test_image()) == 0
    assert compute_pixel_error(encode_image(image, "GIF"), create_test_image()) == 0


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_exif_orientation_is_applied_despite_a_malformed_tag(format):
    orientation_tag = struct.pack(">HHIHH", 0x0112, 3, 1, 6, 0)
    ascii_resolution_tag = struct.pack(">HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0MM\0*\0\0\0\x08\0\x02" + orientation_tag + ascii_resolution_tag + bytes(4)
    data = encode_image(create_test_image().rotate(90, expand=True), format, exif=exif)
    assert compute_pixel_error(data, create_test_image()) < 4


def test_tiff_with_a_wrong_field_type_is_rejected():
    data = encode_image(create_test_image(), "TIFF")
    # Tag 273 is StripOffsets. Field type 4 is LONG, and 2 is ASCII.
    valid_entry, invalid_entry = (struct.pack("<HH", 273, field_type) for field_type in (4, 2))
    with pytest.raises(InvalidInput, match="truncated or damaged"):
        read_image(data.replace(valid_entry, invalid_entry))


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP"])
def test_truncated_file_is_rejected(format):
    data = draw_image(format=format)
    with pytest.raises(InvalidInput, match="truncated or damaged"):
        read_image(data[: len(data) * 3 // 4])


def test_unsupported_format_is_rejected():
    with pytest.raises(InvalidInput, match="not a JPEG"):
        read_image(b"%!PS-Adobe-3.0 EPSF-3.0")


@pytest.mark.parametrize("side_length", [9_000, 13_000, 60_000])
def test_image_over_the_pixel_limit_is_rejected_before_decoding(side_length):
    data = draw_image()
    header = b"IHDR" + struct.pack(">II", side_length, side_length) + data[24:29]
    with pytest.raises(InvalidInput, match=r"limit.* 80,000,000"):
        read_image(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
