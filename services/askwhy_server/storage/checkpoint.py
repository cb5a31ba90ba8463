"""A checkpoint directory and its versioned configuration. `training.weights` handles tensors."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import msgspec

from askwhy.errors import InvalidInput
from askwhy_server.storage.atomic import write_atomically

CONFIG_FILENAME = "network.json"
WEIGHTS_FILENAME = "weights.safetensors"
FORMAT = 1
"""Increment it, and migrate in `Checkpoint.open`, when a config or a weight changes meaning."""


class _Header(msgspec.Struct):
    format: int


class _ConfigFile(_Header):
    network: str
    config: Any


@dataclass(frozen=True)
class Checkpoint:
    """The directory, name and configuration of a trained reference network."""

    directory: Path
    network: str
    config: Any
    """Layer sizes and vocabularies, as JSON data."""

    @classmethod
    def open(cls, directory: Path, expected_network: str | None = None) -> Self:
        """Read the checkpoint in `directory`, which must be of `expected_network` if given."""
        if not is_checkpoint(directory):
            raise InvalidInput(f"{directory} is not a checkpoint: it has no {CONFIG_FILENAME}")
        data = (directory / CONFIG_FILENAME).read_bytes()
        try:
            stored = decode_versioned(data, _ConfigFile, FORMAT, f"the checkpoint {directory}")
        except msgspec.DecodeError as error:
            raise make_damage_error(directory / CONFIG_FILENAME, error) from None
        if expected_network and stored.network != expected_network:
            raise InvalidInput(
                f"{directory} is a checkpoint of {stored.network}, not of {expected_network}"
            )
        return cls(directory, stored.network, stored.config)

    def parse_config[C](self, config_type: type[C]) -> C:
        """Validate `config` and convert it to `config_type`, a dataclass or a msgspec struct."""
        try:
            return msgspec.convert(self.config, config_type)
        except msgspec.ValidationError as error:
            raise make_damage_error(self.directory / CONFIG_FILENAME, error) from None

    def write_config(self, directory: Path) -> None:
        """Write `network.json`, the only file that an adapter's constructor reads."""
        with write_atomically(directory / CONFIG_FILENAME) as path:
            path.write_bytes(msgspec.json.encode(_ConfigFile(FORMAT, self.network, self.config)))


def is_checkpoint(directory: str | Path) -> bool:
    # Unlike Path.is_file() on Python 3.12, this does not raise for an overlong name.
    return os.path.isfile(Path(directory, CONFIG_FILENAME))  # noqa: PTH113


def decode_versioned[T](data: bytes | str, schema: type[T], max_format: int, source: str) -> T:
    """Decode JSON `data` as `schema`, unless its `format` field exceeds `max_format`.

    The version is checked first, since a newer format may have another schema. `source` names the
    data in the error message.
    """
    if (version := msgspec.json.decode(data, type=_Header).format) > max_format:
        raise InvalidInput(
            f"{source} has format {version}, and this askwhy reads up to {max_format}; "
            "upgrade askwhy"
        )
    return msgspec.json.decode(data, type=schema)


def make_damage_error(path: Path, cause: object) -> InvalidInput:
    """Create the error for the checkpoint file at `path`, which is unusable because of `cause`."""
    details = f"{path.name}: {cause}"
    return InvalidInput(f"the checkpoint {path.parent} is damaged ({details}); copy or retrain it")
