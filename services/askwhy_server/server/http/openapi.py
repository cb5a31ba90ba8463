"""Derives the OpenAPI document from the protos' descriptors and comments."""

import ast
import functools
from collections.abc import Sequence
from importlib import metadata, resources
from itertools import pairwise
from typing import Any

from google.protobuf.descriptor import FieldDescriptor

from askwhy.limits import REQUEST_ID_HEADER
from askwhy.v1.types_pb2 import Failure
from askwhy_server.server.http.operations import Operation

type Schema = dict[str, Any]

STREAM_MEDIA_TYPE = "application/x-ndjson"
TIMEOUT_HEADER = "x-timeout-seconds"

_HEADER_PARAMETERS = [
    {"name": name, "in": "header", "description": description, "schema": {"type": json_type}}
    for name, json_type, description in (
        (TIMEOUT_HEADER, "number", "The call's deadline. Default: none."),
        (REQUEST_ID_HEADER, "string", "The id in logs and in the response. Default: random."),
    )
]
_SCALAR_SCHEMAS: dict[int, Schema] = {
    FieldDescriptor.TYPE_BOOL: {"type": "boolean"},
    FieldDescriptor.TYPE_BYTES: {"type": "string", "contentEncoding": "base64"},
    FieldDescriptor.TYPE_DOUBLE: {"type": "number", "format": "double"},
    FieldDescriptor.TYPE_FLOAT: {"type": "number", "format": "float"},
    FieldDescriptor.TYPE_INT32: {"type": "integer", "format": "int32"},
    FieldDescriptor.TYPE_INT64: {"type": ["string", "integer"], "format": "int64"},
    FieldDescriptor.TYPE_STRING: {"type": "string"},
}


def build_openapi_document(operations: Sequence[Operation]) -> Schema:
    """Return an OpenAPI 3.1 document with `operations` and every message that they reference."""
    schemas: dict[str, Schema] = {}
    paths = {
        operation.path: {operation.http_method.lower(): _describe_operation(operation, schemas)}
        for operation in operations
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "askwhy", "version": metadata.version("askwhy")},
        "paths": paths,
        "security": [{"token": []}],
        "components": {
            "schemas": schemas,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _describe_operation(operation: Operation, schemas: dict[str, Schema]) -> Schema:
    part = response = _reference_message(operation.response_type.DESCRIPTOR, schemas)
    if operation.list_key:
        properties = {operation.list_key: {"type": "array", "items": part}}
        response = {"type": "object", "properties": properties}
    failure = _reference_message(Failure.DESCRIPTOR, schemas)
    description: Schema = {
        "operationId": operation.path.rpartition("/")[2],
        "summary": operation.summary,
        "parameters": _HEADER_PARAMETERS,
        "responses": {
            "200": {
                "description": f"The result. With Accept: {STREAM_MEDIA_TYPE}, a line for each "
                'part of it, or {"failure": Failure} as the last line.',
                "content": _describe_json(response) | {STREAM_MEDIA_TYPE: {"schema": part}},
            },
            "default": {"description": "The cause.", "content": _describe_json(failure)},
        },
    }
    if operation.http_method == "POST":
        request = _reference_message(operation.request_type.DESCRIPTOR, schemas)
        description["requestBody"] = {"required": True, "content": _describe_json(request)}
    return description


def _describe_json(schema: Schema) -> Schema:
    return {"application/json": {"schema": schema}}


def _reference_message(descriptor: Any, schemas: dict[str, Schema]) -> Schema:
    """Add the schema of the message `descriptor` to `schemas`, and return a reference to it."""
    if (name := descriptor.name) not in schemas:
        comments = _read_comments(descriptor.file.name)
        schemas[name] = {"type": "object", "description": comments.get(name, "")}
        schemas[name]["properties"] = {
            field.name: _describe_field(field, schemas)
            | {"description": comments.get(f"{name}.{field.name}", "")}
            for field in descriptor.fields
        }
    return {"$ref": f"#/components/schemas/{name}"}


def _describe_field(field: Any, schemas: dict[str, Schema]) -> Schema:
    if field.message_type:
        schema = _reference_message(field.message_type, schemas)
    elif field.enum_type:
        schema = {"type": "string", "enum": [value.name for value in field.enum_type.values]}
    else:
        schema = _SCALAR_SCHEMAS[field.type]
    return {"type": "array", "items": schema} if field.is_repeated else schema


@functools.cache
def _read_comments(proto_path: str) -> dict[str, str]:
    """Return comments by "Message" and "Message.field". Only the generated type stubs keep them."""
    stub_path = proto_path.removeprefix("askwhy/").replace(".proto", "_pb2.pyi")
    module = ast.parse(resources.files("askwhy").joinpath(stub_path).read_text("utf-8"))
    comments = {}
    for message in (node for node in module.body if isinstance(node, ast.ClassDef)):
        comments[message.name] = ast.get_docstring(message)
        for node, next_node in pairwise([*message.body, None]):
            match node, next_node:
                case ast.FunctionDef(name) as function, _:
                    comments[f"{message.name}.{name}"] = ast.get_docstring(function)
                case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    comments[f"{message.name}.{name}"] = text
    return {name: " ".join(text.split()) for name, text in comments.items() if text}
