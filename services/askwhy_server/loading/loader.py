"""Loads the model that the user named: its adapter, its backend and their runner."""

import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from askwhy.errors import AskwhyError, InvalidInput
from askwhy_server.inference.adapters.base import Adapter
from askwhy_server.inference.adapters.custom import CustomAdapter
from askwhy_server.inference.backends.memory import pause_garbage_collection, retain_freed_memory
from askwhy_server.inference.config import ModelSettings
from askwhy_server.inference.runner import ModelRunner
from askwhy_server.inference.telemetry import disable_telemetry
from askwhy_server.loading.backend_factory import check_backend, create_backend
from askwhy_server.loading.errors import CUSTOM_NETWORK_HINT, get_first_line, translate_file_errors
from askwhy_server.logs import log
from askwhy_server.reference_models import NETWORKS, find_checkpoint, import_network_module

_FACTORY = re.compile(r"[\w.]+:\w+")
_FILE_AND_FACTORY = re.compile(r"(\.py|/.*):\w+$")


def load_model(source: str, settings: ModelSettings) -> ModelRunner:
    """Load `source`, a value of `--model`, on the device and backend of `settings`, and warm it up.

    Call `runner.adapter.close()` when it is no longer served.
    """
    try:
        with ExitStack() as cleanup:
            selection = check_backend(source, settings)
            adapter = load_adapter(source, settings)
            cleanup.callback(adapter.close)
            backend, fallback_reason = create_backend(source, adapter, settings, selection)
            runner = ModelRunner(source, adapter, backend)
            retain_freed_memory()  # Not earlier: the memory that loading freed should be returned.
            runner.warm_up()
            cleanup.pop_all()
    except AskwhyError:
        raise
    except Exception as error:  # An architecture that breaks the conventions of its family.
        cause = f"{type(error).__name__}: {get_first_line(error)}"
        raise InvalidInput(
            f"askwhy cannot run {source} ({cause}); {CUSTOM_NETWORK_HINT}"
        ) from error
    if fallback_reason:
        runner.device_warning = (
            f"{source} runs on the CPU although this machine has a GPU: {fallback_reason}"
        )
        log.warning("using the CPU", model=source, cause=fallback_reason)
    return runner


def load_adapter(source: str, settings: ModelSettings) -> Adapter[Any]:
    """`source` is a hub name, a directory, a bundled name or `package.module:factory`."""
    disable_telemetry()
    if settings.revision and (
        Path(source).exists() or _FACTORY.fullmatch(source) or source in NETWORKS
    ):
        raise InvalidInput(
            f"{source} is not a hub model, so it has no revision {settings.revision}"
        )
    if _FACTORY.fullmatch(source) and ".py:" not in source:
        adapter: Adapter[Any] = CustomAdapter(source)
    elif checkpoint := find_checkpoint(source):
        with translate_file_errors(source):
            adapter = import_network_module(checkpoint.network, "adapter").create_adapter(
                checkpoint
            )
    elif Path(source).is_file() or (_FILE_AND_FACTORY.search(source) and not Path(source).is_dir()):
        raise InvalidInput(
            f"{source} names a file; give a model's directory, or the function that builds your "
            "network, such as mynet:build for mynet.py in the working directory (docs/models.md)"
        )
    else:
        with translate_file_errors(source), pause_garbage_collection():
            # transformers takes seconds to import, and the other sources do not need it.
            from askwhy_server.loading.pretrained_loader import load_pretrained_adapter

            adapter = load_pretrained_adapter(source, settings)
    if settings.prompt is not None and not adapter.accepts_prompt:
        raise InvalidInput(f"{source} takes no prompt; --prompt is for generative models")
    return adapter
