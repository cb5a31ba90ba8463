"""Reads and writes tensors as safetensors files."""

from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
from torch import Tensor, nn

from askwhy_server.storage.atomic import write_atomically
from askwhy_server.storage.checkpoint import WEIGHTS_FILENAME, Checkpoint, make_damage_error


def read_weights(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Return the state dict of `checkpoint`, on the CPU."""
    try:
        return safetensors.torch.load_file(checkpoint.directory / WEIGHTS_FILENAME)
    except (OSError, safetensors.SafetensorError) as error:
        raise make_damage_error(checkpoint.directory / WEIGHTS_FILENAME, error) from None


def load_weights[N: nn.Module](checkpoint: Checkpoint, network: N) -> N:
    """Copy the weights of `checkpoint` into `network`, which keeps its dtypes, and return it."""
    try:
        network.load_state_dict(read_weights(checkpoint))
    except RuntimeError:
        cause = "its keys or shapes do not match the configuration"
        raise make_damage_error(checkpoint.directory / WEIGHTS_FILENAME, cause) from None
    return network


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None
) -> None:
    """Atomically write `tensors` and optional header `metadata` to `path`."""
    # safetensors rejects tensors that share memory, and its save_file() sets mode 0600.
    copies = {key: tensors[key].detach().to("cpu", copy=True).contiguous() for key in tensors}
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(safetensors.torch.save(copies, metadata))
