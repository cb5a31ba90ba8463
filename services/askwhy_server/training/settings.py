"""Applies `--set` overrides to a network's settings, and serializes settings."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from askwhy.errors import InvalidInput


def apply_overrides[S](settings: S, overrides: Sequence[str]) -> S:
    """Return a validated copy of `settings` with `overrides`, each NAME=VALUE, applied.

    `settings` is a dataclass or a msgspec struct, and NAME is a field's serialized name.
    """
    values = serialize_settings(settings)
    for override in overrides:
        name, separator, value = override.partition("=")
        if not separator or (name := name.replace("-", "_")) not in values:
            raise InvalidInput(f"--set {override}: give NAME=VALUE, for one of {', '.join(values)}")
        values[name] = value
    try:
        return msgspec.convert(values, type(settings), strict=False, dec_hook=lambda t, v: t(v))
    except msgspec.ValidationError as error:
        raise InvalidInput(f"--set: {str(error).replace('$.', '')}") from None


def serialize_settings(settings: object, encode_path: Callable[[Path], str] = str) -> Any:
    """Convert `settings` to JSON data, with `encode_path` applied to each `Path`."""
    return msgspec.json.decode(msgspec.json.encode(settings, enc_hook=encode_path))
