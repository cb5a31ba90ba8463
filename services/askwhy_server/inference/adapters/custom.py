"""The user's own torch network, from `--model package.module:factory`.

docs/models.md describes the members that it must have.
"""

import importlib
import inspect
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from PIL.Image import Image
from torch import Tensor, nn

from askwhy.errors import InvalidInput, UnknownModel
from askwhy.v1.types_pb2 import CONTEXT_KIND_DOCUMENTS, CONTEXT_KIND_PASSAGE
from askwhy_server.context.base import BaseContext
from askwhy_server.context.kinds import CONTEXT_CLASSES
from askwhy_server.context.tables import ParsedTable
from askwhy_server.inference.adapters.base import Adapter
from askwhy_server.inference.adapters.classification import (
    AnswerChoices,
    ClassBatch,
    ClassificationQuery,
    Classifier,
)
from askwhy_server.inference.adapters.network_state import preserve_state
from askwhy_server.inference.backends.base import Backend
from askwhy_server.inference.batch import Array, SharedContext, split_rows
from askwhy_server.inference.network import Network, interpolate_embeddings

_REQUIRED_MEMBERS = ("kind", "embedding", "pad_id", "tokenize", "answers", "encode")


class _UserEncoding(NamedTuple):
    encoded: Any


class _UserClassifier(Classifier):
    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def encode_content(self, content: Any) -> _UserEncoding:
        encoded = self.network.encode(content)
        return _UserEncoding(
            torch.from_numpy(encoded) if isinstance(encoded, np.ndarray) else encoded
        )

    def compute_logits(self, batch: ClassBatch) -> Tensor:
        embed, (ids, baseline_ids, mask) = self.network.embedding, batch.inputs
        embeddings = interpolate_embeddings(embed(baseline_ids), embed(ids), batch.alphas)
        logits = self.network(embeddings, mask, batch.shared.encoded)
        if not isinstance(logits, Tensor):
            raise InvalidInput(
                "forward() must return one tensor of shape (batch_size, answer_count)"
            )
        return logits


class CustomAdapter(Adapter[AnswerChoices]):
    accepts_probes = owns_weights = False

    def __init__(self, source: str) -> None:
        self._source, self._network = source, _call_factory(source)
        kind = CONTEXT_CLASSES[self._network.kind].kind
        self.kinds = (kind, CONTEXT_KIND_DOCUMENTS) if kind == CONTEXT_KIND_PASSAGE else (kind,)
        self.baseline = f"token {self._network.pad_id}"
        self._exit_stack = ExitStack()
        self._exit_stack.enter_context(preserve_state(self._network))

    def load_network(self) -> Network:
        return _UserClassifier(self._network)

    def close(self) -> None:
        self._exit_stack.close()

    def get_identity(self) -> object:
        """Includes the network's source code, which determines results as its weights do."""
        modules = (
            inspect.getmodule(type(self._network)),
            sys.modules[self._source.partition(":")[0]],
        )
        paths = [Path(file) for module in modules if (file := getattr(module, "__file__", None))]
        code = b"".join(path.read_bytes() for path in paths if path.is_file())
        version = str(getattr(self._network, "version", ""))
        return ["custom", 1, self._source, xxhash.xxh3_128_hexdigest(code), version]

    def preprocess_context(self, context: BaseContext[Any]) -> AnswerChoices:
        content, byte_count = context.decode(), 8 * context.message.ByteSize()
        if isinstance(content, ParsedTable):
            content = [content.columns, *content.rows]
        elif isinstance(content, Image):
            byte_count = 4 * content.width * content.height
        # A network is never given an empty passage, which an empty list of documents would be.
        if content == "" or not (answers := list(map(str, self._network.answers(content)))):
            raise InvalidInput(f"{self._source} has no answer to choose from in this context")
        return AnswerChoices(answers, SharedContext(context.digest, content), byte_count)

    def tokenize_question(self, question: str, context: AnswerChoices) -> ClassificationQuery:
        return ClassificationQuery(self._network, question, context)

    def encode_context(self, backend: Backend, source: Any) -> _UserEncoding:
        return backend.run(_UserClassifier.encode_content, source)

    def predict(self, backend: Backend, batch: ClassBatch) -> list[tuple[Array, ...]]:
        return split_rows(backend.run(Classifier.score_classes, batch))


def _call_factory(source: str) -> Any:
    module_name, _, factory_name = source.partition(":")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # As `python -m` would, but after installed packages.
    try:
        factory = getattr(importlib.import_module(module_name), factory_name)
    except (ImportError, AttributeError) as error:
        raise UnknownModel(f"cannot import {source}: {error}") from None
    try:
        network = factory()
    except Exception as error:
        raise InvalidInput(f"{source} raised {type(error).__name__}: {error}") from error
    if not isinstance(network, nn.Module):
        raise InvalidInput(f"{source} must return a torch.nn.Module (docs/models.md)")
    if missing := [member for member in _REQUIRED_MEMBERS if not hasattr(network, member)]:
        raise InvalidInput(f"{source}'s network lacks {', '.join(missing)} (docs/models.md)")
    if str(network.kind) not in CONTEXT_CLASSES:
        raise InvalidInput(f"{source}'s kind must be one of {', '.join(CONTEXT_CLASSES)}")
    return network
