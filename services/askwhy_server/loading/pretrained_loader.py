"""Finds the adapter for a Hugging Face model. Importing this module imports transformers."""

from pathlib import Path
from typing import Any

from askwhy.errors import InvalidInput, UnknownModel
from askwhy_server.inference.adapters.base import Adapter
from askwhy_server.inference.adapters.extractive import ExtractiveAdapter
from askwhy_server.inference.adapters.generative.blip import BlipAdapter
from askwhy_server.inference.adapters.generative.decoder_only import DecoderOnlyAdapter
from askwhy_server.inference.adapters.generative.encoder_decoder import EncoderDecoderAdapter
from askwhy_server.inference.adapters.model_location import locate_model
from askwhy_server.inference.adapters.pretrained import PretrainedFiles
from askwhy_server.inference.config import ModelSettings
from askwhy_server.loading.errors import CUSTOM_NETWORK_HINT, get_first_line
from askwhy_server.reference_models import NETWORKS, get_bundled_directory

# The first class that supports an architecture serves it.
ADAPTER_CLASSES = (BlipAdapter, ExtractiveAdapter, EncoderDecoderAdapter, DecoderOnlyAdapter)


def load_pretrained_adapter(source: str, settings: ModelSettings) -> Adapter[Any]:
    """`source` is a hub name or a directory from `save_pretrained`."""
    is_directory = Path(source).is_dir()
    if source.startswith(("/", ".", "~")) and not is_directory:
        raise UnknownModel(f"there is no model directory at {source}")
    if is_directory and not any(
        Path(source, name).is_file() for name in ("config.json", "adapter_config.json")
    ):
        raise InvalidInput(
            f"{source} has no config.json; give a directory from save_pretrained or askwhy train"
        )
    try:
        location = locate_model(source, settings.revision)
    except OSError as error:
        bundled = ", ".join(name for name in NETWORKS if get_bundled_directory(name).is_dir())
        raise UnknownModel(
            f"cannot find the model {source!r} as a directory or on the hub "
            f"({get_first_line(error)}); the bundled models are {bundled}, "
            "and your own is package.module:factory"
        ) from None
    except InvalidInput:
        raise
    except ValueError as error:
        raise InvalidInput(f"{source}: {get_first_line(error)}; {CUSTOM_NETWORK_HINT}") from None
    config, architecture = location.config, location.architecture
    for adapter_class in ADAPTER_CLASSES:
        if adapter_class.supports_architecture(architecture, config):
            return adapter_class(PretrainedFiles(location), settings)
    raise InvalidInput(
        f"{source} is a {architecture}, which has no supported QA head; {CUSTOM_NETWORK_HINT}"
    )
