"""What every kind of context provides."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import ClassVar

from askwhy import limits
from askwhy.v1.types_pb2 import Context, ContextKind, Source

type Kind = ContextKind.ValueType


class BaseContext[Content](ABC):
    """A view of a `Context` message of one kind. Creating it decodes nothing."""

    kind: ClassVar[Kind]
    name: ClassVar[str]
    """The message's field that holds this kind."""
    default_metric: ClassVar[str]

    def __init__(self, message: Context) -> None:
        self.message = message

    @cached_property
    def digest(self) -> str:
        """SHA-256 of the content, since protobuf's bytes are not canonical. Audits store it."""
        encoding, content = self.serialize_content()
        digest = hashlib.sha256(f"{self.name} {encoding}\n".encode())
        digest.update(content)
        if self.message.HasField("system") or self.message.history:
            turns = [(turn.role, turn.content) for turn in self.message.history]
            conversation = self.message.HasField("system"), self.message.system, turns
            digest = hashlib.sha256(json.dumps([digest.hexdigest(), conversation]).encode())
        return digest.hexdigest()

    @abstractmethod
    def serialize_content(self) -> tuple[str | None, bytes]:
        """The encoding's name if this kind has several, and bytes that identify the content."""

    def check_limits(self) -> None:
        limits.check_conversation(self.message)
        self.check_content()

    def replace_content(self, content: Context) -> Context:
        """The passage, documents, table or image of `content`, with this conversation."""
        system = self.message.system if self.message.HasField("system") else None
        message = Context(system=system, history=self.message.history)
        message.MergeFrom(content)
        return message

    @abstractmethod
    def list_sources(self) -> list[Source]:
        """The sentences, rows or regions that attribution scores, in order."""

    @abstractmethod
    def delete_sources(
        self, sources: Sequence[Source], deleted: Collection[int]
    ) -> tuple[Context, list[Source]]:
        """The context without the `deleted` indices of `sources`, and the other sources in it."""

    @abstractmethod
    def check_content(self) -> None:
        """Raise `InvalidContext` if the content is empty or too large, without decoding it."""

    @abstractmethod
    def decode(self) -> Content:
        """The content as a model reads it. Raises `InvalidContext` if it is malformed."""


class TextContext[Content](BaseContext[Content]):
    """A kind that a language model can read in its prompt."""

    @abstractmethod
    def format_text(self) -> str: ...

    @abstractmethod
    def locate_sources(self, sources: Sequence[Source]) -> list[tuple[int, int]]:
        """The start and end of each of `sources` in `format_text()`."""
