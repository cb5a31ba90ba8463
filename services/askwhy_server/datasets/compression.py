"""Reads the bytes of plain, gzip, bzip2 and xz data files."""

import bz2
import gzip
import lzma
import zlib
from pathlib import Path

from askwhy.channel import read_file
from askwhy.errors import InvalidInput

MAX_DATA_BYTES = 2**30
CODECS_BY_SUFFIX = {".gz": gzip, ".bz2": bz2, ".xz": lzma}
_ARCHIVE_SUFFIXES = (".zip", ".7z", ".rar", ".tar", ".tgz", ".zst")


def get_uncompressed_name(path: Path) -> str:
    """Return the case-folded file name of `path` without its compression or archive suffix."""
    is_compressed = path.suffix.lower() in (*CODECS_BY_SUFFIX, *_ARCHIVE_SUFFIXES)
    return (path.stem if is_compressed else path.name).casefold()


def read_data_file(path: Path, max_bytes: int = MAX_DATA_BYTES) -> bytes:
    """Return the content of `path`, decompressed if its suffix is .gz, .bz2 or .xz.

    Raises:
        InvalidInput: `path` is unreadable, corrupt or an archive, or its decompressed size exceeds
            `max_bytes` (default 1 GiB).
    """
    if path.suffix.lower() in _ARCHIVE_SUFFIXES or get_uncompressed_name(path).endswith(".tar"):
        raise InvalidInput(f"{path} is an archive; unpack it first")
    if not (codec := CODECS_BY_SUFFIX.get(path.suffix.lower())):
        return read_file(path, max_bytes)
    try:
        with codec.open(path) as file:
            data: bytes = file.read(max_bytes + 1)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        cause = getattr(error, "strerror", None) or f"truncated or corrupt {codec.__name__} data"
        raise InvalidInput(f"cannot read {str(path)!r}: {cause}") from None
    if len(data) > max_bytes:
        raise InvalidInput(f"{path} decompresses to more than the limit of {max_bytes:,} bytes")
    return data
