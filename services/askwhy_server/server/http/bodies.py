"""Converts between HTTP bodies and protobuf messages, in the protos' JSON form."""

import asyncio
import re
from typing import Any

from google.protobuf import json_format
from google.protobuf.message import Message
from starlette.requests import Request

from askwhy.errors import InvalidInput
from askwhy.limits import MAX_MESSAGE_BYTES, check_size
from askwhy_server.server.http.errors import BodyTooLarge

# The largest image takes `MAX_MESSAGE_BYTES` in base64, and the other fields need room beside it.
MAX_BODY_BYTES = MAX_MESSAGE_BYTES + 2**16
# Each key or value costs about 100 bytes and 5 microseconds to parse, however short its text is.
MAX_JSON_TOKENS = 1_000_000
# Up to this size a body is parsed on the event loop, which costs less than a thread hop.
_MAX_EVENT_LOOP_BYTES = 2**14
_JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


async def read_message[M: Message](request: Request, message_type: type[M]) -> M:
    """Read and parse the body, whatever its Content-Type. Raise `InvalidInput` with the cause."""
    body = await read_body(request)
    if len(body) <= _MAX_EVENT_LOOP_BYTES:
        return _parse_message(body, message_type)
    return await asyncio.to_thread(_parse_message, body, message_type)


async def read_body(request: Request) -> bytearray:
    _check_body_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        _check_body_size(len(body))
    return body


def has_too_many_tokens(body: bytearray, delimiters: bytes) -> bool:
    """Whether `body` has `MAX_JSON_TOKENS` quoted strings, or as many `delimiters` outside them."""
    if len(body) <= MAX_JSON_TOKENS:
        return False
    structure, string_count = _JSON_STRING.subn(b"", body, MAX_JSON_TOKENS)
    return max(string_count, sum(map(structure.count, delimiters))) >= MAX_JSON_TOKENS


def convert_message(message: Message) -> dict[str, Any]:
    return json_format.MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )


def _check_body_size(byte_count: int) -> None:
    if byte_count > MAX_BODY_BYTES:
        raise BodyTooLarge(f"the body is over the limit of {MAX_BODY_BYTES:,} bytes")


def _parse_message[M: Message](body: bytearray, message_type: type[M]) -> M:
    if has_too_many_tokens(body, b",:[{"):
        raise BodyTooLarge(f"the body has over {MAX_JSON_TOKENS:,} JSON keys and values")
    try:
        text = body.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidInput("the body is not UTF-8 text") from None
    if not text.lstrip().startswith("{"):  # `Parse` would read `[]` as an empty message.
        raise InvalidInput("the body must be a JSON object")
    try:
        message = json_format.Parse(text, message_type())
    except json_format.ParseError as error:
        # The message can quote the body, including an unpaired surrogate.
        cause = " ".join(str(error)[:1_000].split()).encode(errors="replace").decode()
        raise InvalidInput(f"the body is invalid: {cause}") from None
    check_size("the request", message.ByteSize(), MAX_MESSAGE_BYTES, "bytes", BodyTooLarge)
    return message
