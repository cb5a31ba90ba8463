"""Finds a Hugging Face model's files and loads its weights, with any LoRA adapter applied."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from huggingface_hub import snapshot_download
from safetensors import safe_open
from transformers import AutoConfig
from transformers.utils import (
    SAFE_WEIGHTS_INDEX_NAME,
    SAFE_WEIGHTS_NAME,
    WEIGHTS_INDEX_NAME,
    WEIGHTS_NAME,
    logging,
)
from transformers.utils.hub import cached_file, has_file

from askwhy.errors import InvalidInput

ADAPTER_CONFIG_NAME = "adapter_config.json"
_ADAPTER_WEIGHTS_NAME = "adapter_model.safetensors"
_TOKEN_MATRIX_KEY = re.compile(
    r"\.(embed_tokens|embed_in|word_embeddings|wte|shared|lm_head)(\.base_layer)?\.weight$"
)
_REDUNDANT_KEY = re.compile(r"\.(modules_to_save|original_module)\.(weight|bias)$")
_QUANTIZATION_KEY = re.compile(r"scale|zero_?point|qzeros|qweight|absmax|SCB|\.biases$")


class Repository(NamedTuple):
    """A directory, or a hub name and its revision."""

    name: str
    revision: str | None = None

    def find_file(self, filename: str) -> str | None:
        return cached_file(
            self.name, filename, revision=self.revision, _raise_exceptions_for_missing_entries=False
        )

    def has_any_file(self, *filenames: str) -> bool:
        return any(has_file(self.name, filename, self.revision) for filename in filenames)


@dataclass(frozen=True)
class ModelLocation:
    base: Repository
    config: Any
    adapter: Repository | None = None
    """A PEFT adapter of `base`."""
    adapter_task: str | None = None

    @property
    def source(self) -> str:
        return (self.adapter or self.base).name

    @property
    def architecture(self) -> str:
        """An adapter may add a QA head to a base model that has none."""
        name = str((self.config.architectures or [self.config.model_type])[0])
        return f"{name}ForQuestionAnswering" if self.adapter_task == "QUESTION_ANS" else name

    @property
    def resized_vocab_size(self) -> int | None:
        """The row count of the adapter's own token embeddings, which peft saves after a resize."""
        if not (self.adapter and (path := self.adapter.find_file(_ADAPTER_WEIGHTS_NAME))):
            return None
        with safe_open(path, "pt") as file:
            key = next(filter(_TOKEN_MATRIX_KEY.search, file.keys()), None)
            return int(file.get_slice(key).get_shape()[0]) if key else None


def locate_model(source: str, revision: str | None = None) -> ModelLocation:
    """Load the configuration of `source`, or of its base model if it is a PEFT adapter."""
    repository = Repository(source, revision)
    if (adapter_path := repository.find_file(ADAPTER_CONFIG_NAME)) is None:
        return ModelLocation(repository, _load_config(repository))
    adapter_config = json.loads(Path(adapter_path).read_bytes())
    base = repository
    if not (
        repository.find_file("config.json")
        and repository.has_any_file(SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME)
    ):
        if not (base_name := adapter_config.get("base_model_name_or_path")):
            raise InvalidInput(
                f"{source} is an adapter whose {ADAPTER_CONFIG_NAME} names no base model"
            )
        base = Repository(base_name, adapter_config.get("revision"))
    return ModelLocation(base, _load_config(base), repository, adapter_config.get("task_type"))


def load_weights(
    loader: Any,
    location: ModelLocation,
    dtype: torch.dtype = torch.float32,
    device: torch.device | None = None,
) -> Any:
    """Load a model with `loader`. It is refused if a weight would be random or misread."""
    with _hide_adapter(location) as base, _hide_loading_bar():
        try:
            model, report = loader.from_pretrained(
                base.name,
                revision=base.revision,
                config=location.config,
                dtype=dtype,
                device_map=device,
                use_safetensors=True,
                # A mapped file that is overwritten would change the weights under the running
                # server, and not its fingerprint. The hub's cache never overwrites a file.
                disable_mmap=(device is None and Path(base.name).is_dir()) or None,
                trust_remote_code=False,
                output_loading_info=True,
            )
        except OSError:
            if base.has_any_file(WEIGHTS_NAME, WEIGHTS_INDEX_NAME) and not base.has_any_file(
                SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME
            ):
                raise _make_pickle_error(location.base.name) from None
            raise
    if dropped := sorted(filter(_QUANTIZATION_KEY.search, report["unexpected_keys"])):
        raise InvalidInput(
            f"{location.base.name} is quantized in a way that transformers does not apply "
            f"({dropped[0]} would be ignored); use its unquantized weights"
        )
    missing = set(report["missing_keys"])
    if location.adapter:
        if vocab_size := location.resized_vocab_size:
            model.resize_token_embeddings(vocab_size, mean_resizing=False)
        model, adapter_keys = _apply_adapter(model, location.adapter)
        missing = {
            key for key in missing if not any(name.endswith(f".{key}") for name in adapter_keys)
        }
    if missing:
        raise InvalidInput(
            f"{location.source} has no weights for {min(missing)}; fine-tune it for QA first"
        )
    return model


def _load_config(repository: Repository) -> Any:
    config = AutoConfig.from_pretrained(
        repository.name, revision=repository.revision, trust_remote_code=False
    )
    settings = (
        getattr(c, name, None)
        for c in (config, config.get_text_config())
        for name in ("quantization_config", "quantization")
    )
    if quantization := next(filter(None, settings), None):
        from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

        method = (
            quantization.get("quant_method") if isinstance(quantization, dict) else quantization
        )
        if method != "bitsandbytes" and method not in AUTO_QUANTIZER_MAPPING:
            raise InvalidInput(
                f"{repository.name} is quantized in a way that transformers does not apply "
                f"({method or 'no quant_method'}); use its unquantized weights"
            )
    return config


def _apply_adapter(model: Any, adapter: Repository) -> tuple[Any, list[str]]:
    """The model with `adapter` applied, and the names of the adapter's weights."""
    import peft  # It takes a second to import.

    if (path := adapter.find_file(_ADAPTER_WEIGHTS_NAME)) is None:
        if adapter.has_any_file("adapter_model.bin"):
            raise _make_pickle_error(adapter.name)
        raise InvalidInput(f"{adapter.name} has no {_ADAPTER_WEIGHTS_NAME}")
    config = peft.PeftConfig.from_pretrained(adapter.name, revision=adapter.revision)
    if config.is_prompt_learning:
        raise InvalidInput(
            f"{adapter.name} is a prompt-learning adapter, which cannot be merged "
            "into weights; use LoRA"
        )
    config.base_model_name_or_path = None  # peft warns if it differs from the loaded path.
    wrapped = peft.get_peft_model(model, config)
    result = wrapped.load_adapter(str(Path(path).parent), "default", torch_device="cpu")
    # peft saves resized embeddings in `modules_to_save` three times, and reads only one copy.
    unexpected = [key for key in result.unexpected_keys if not _REDUNDANT_KEY.search(key)]
    if unmatched := [*unexpected, *result.missing_keys]:
        raise InvalidInput(
            f"the adapter {adapter.name} does not fit its base model at {unmatched[0]}"
        )
    # Merging into 16-bit weights would round much of the update away.
    model = _merge_adapter(wrapped) if model.dtype == torch.float32 else wrapped.get_base_model()
    with safe_open(path, "pt") as file:
        return model, list(file.keys())


def _merge_adapter(wrapped: Any) -> Any:
    """An adapted layer first gets its own copy of a tied weight, so that no other layer changes."""
    parameters = wrapped.named_parameters(remove_duplicate=False)
    reference_counts = Counter(parameter.data_ptr() for _, parameter in parameters)
    for name, layer in wrapped.named_modules():
        weight = getattr(layer, "weight", None) if name.endswith(".base_layer") else None
        if weight is not None and reference_counts[weight.data_ptr()] > 1:
            layer.weight = torch.nn.Parameter(weight.detach().clone(), requires_grad=False)
    return wrapped.merge_and_unload()


def _make_pickle_error(name: str) -> InvalidInput:
    return InvalidInput(
        f"{name} has only pickled .bin weights, which can run code when loaded; "
        "save them as safetensors with save_pretrained, and give that directory"
    )


@contextmanager
def _hide_adapter(location: ModelLocation) -> Iterator[Repository]:
    """The base without an adapter beside it, which transformers would load without checking it."""
    if location.base != location.adapter:
        yield location.base
        return
    name, revision = location.base
    directory = Path(
        name
        if Path(name).is_dir()
        else snapshot_download(name, revision=revision, allow_patterns=["*.json", "*.safetensors"])
    )
    with TemporaryDirectory() as links:
        for path in directory.iterdir():
            if not path.name.startswith("adapter_"):
                Path(links, path.name).symlink_to(path.resolve())
        yield Repository(links)


@contextmanager
def _hide_loading_bar() -> Iterator[None]:
    """Downloads keep their progress bars; the one for reading weights is over at once."""
    previous_hook = logging.set_tqdm_hook(
        lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True})
    )
    try:
        yield
    finally:
        logging.set_tqdm_hook(previous_hook)
