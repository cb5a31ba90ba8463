"""Converts results to dictionaries, JSON and HTML pages."""

import json
from typing import Any

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

from askwhy.rendering.page import render_page
from askwhy.v1.attribution_pb2 import Explanation


def to_dict(result: Message) -> dict[str, Any]:
    """Return the fields of `result` by their proto names, without unset optional ones.

    `Explanation.image_preview` is omitted, since it only serves rendering.
    """
    fields = MessageToDict(
        result, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
    fields.pop("image_preview", None)
    return fields


def to_json(result: Message, indent: int | None = 2) -> str:
    """Return `to_dict(result)` as JSON. With `indent=None` it is a single line."""
    return json.dumps(to_dict(result), indent=indent)


def to_html(explanation: Explanation) -> str:
    """Return a self-contained page. It includes the context if the context is attributed."""
    return render_page(explanation)
