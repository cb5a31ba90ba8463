"""The registry of the papers' networks. Importing it imports neither a network nor torch.

Each network is a package with `adapter.create_adapter(checkpoint)`, `training.PRESETS` and
`training.create_task(job, settings)`. If its weights are shipped, `bundled/` contains a checkpoint.
"""

import importlib
from pathlib import Path
from types import ModuleType

from askwhy.errors import InvalidInput, UnknownModel
from askwhy_server.storage.checkpoint import Checkpoint, is_checkpoint

NETWORKS = {
    "neural-programmer": "neural_programmer",
    "qanet": "qanet",
    "show-ask-attend": "show_ask_attend",
    "dmn": "dmn",
}
"""Maps each network's name to its package."""


def import_network_module(network: str, module_name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{NETWORKS[network]}.{module_name}")


def get_bundled_directory(network: str) -> Path:
    return Path(__file__).parent / NETWORKS[network] / "bundled"


def find_checkpoint(source: str, expected_network: str | None = None) -> Checkpoint | None:
    """Open `source` if it is a bundled network's name or a checkpoint directory, else return None.

    If `expected_network` is given, a checkpoint of another network is rejected.
    """
    is_bundled = source in NETWORKS and is_checkpoint(get_bundled_directory(source))
    if is_bundled and is_checkpoint(source):
        raise InvalidInput(
            f"{source} is both a bundled model and a local directory; give ./{source} for the "
            "directory, or rename it"
        )
    if is_bundled or is_checkpoint(source):
        directory = get_bundled_directory(source) if is_bundled else Path(source)
        checkpoint = Checkpoint.open(directory, expected_network)
        if checkpoint.network not in NETWORKS:
            raise InvalidInput(f"{directory} contains the unknown network {checkpoint.network!r}")
        return checkpoint
    if source in NETWORKS:
        raise UnknownModel(
            f"{source} has no bundled weights; run `askwhy train {source} DATA --out DIR`, "
            "and give --model DIR"
        )
    return None
