"""Finds the class of a `Context` message."""

from typing import Any

from askwhy.errors import InvalidInput
from askwhy.limits import MISSING_CONTEXT
from askwhy.v1.types_pb2 import CONTEXT_KIND_UNSPECIFIED, Context
from askwhy_server.context.base import BaseContext, Kind
from askwhy_server.context.documents import DocumentsContext
from askwhy_server.context.image import ImageContext
from askwhy_server.context.passage import PassageContext
from askwhy_server.context.table import TableContext

CONTEXT_CLASSES: dict[str, type[BaseContext[Any]]] = {
    context_class.name: context_class
    for context_class in (PassageContext, DocumentsContext, TableContext, ImageContext)
}


def parse_context(message: Context) -> BaseContext[Any]:
    """Raises `InvalidInput` unless `message` holds content of a listed kind."""
    if (name := message.WhichOneof("kind")) not in CONTEXT_CLASSES:
        raise InvalidInput(MISSING_CONTEXT)
    return CONTEXT_CLASSES[name](message)


def compute_digest(message: Context) -> str:
    return parse_context(message).digest


def get_kind(message: Context) -> Kind:
    """Also for a message that holds only a digest, which begins with the kind's name."""
    name = message.digest.partition(":")[0] or message.WhichOneof("kind")
    return CONTEXT_CLASSES[name].kind if name in CONTEXT_CLASSES else CONTEXT_KIND_UNSPECIFIED


def get_kind_name(kind: Kind) -> str:
    for name, context_class in CONTEXT_CLASSES.items():
        if context_class.kind == kind:
            return name
    raise InvalidInput(f"kind must be one of {', '.join(CONTEXT_CLASSES)}")


def get_kind_plural(kind: Kind) -> str:
    return f"{get_kind_name(kind).removesuffix('s')}s"
