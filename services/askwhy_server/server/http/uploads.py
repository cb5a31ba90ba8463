"""Parses a data file that the web page uploads, so that the page can list its rows."""

import asyncio
from typing import Any

from askwhy.errors import InvalidInput
from askwhy_server.datasets.compression import CODECS_BY_SUFFIX
from askwhy_server.datasets.formats import parse_upload
from askwhy_server.server.http.bodies import (
    MAX_JSON_TOKENS,
    convert_message,
    has_too_many_tokens,
    read_body,
)
from askwhy_server.server.http.errors import BodyTooLarge
from askwhy_server.server.http.exchange import Exchange

# Bounds the unpacking of a workbook or Parquet, and the response: rows can repeat one passage.
MAX_DECODED_BYTES = 64 * 2**20
MAX_RETURNED_ROWS = 50_000
_MAX_RETURNED_PROBLEMS = 20
_JSON_AND_CSV_DELIMITERS = b",[{;\t\r\n"


class UploadParser:
    """Parses one upload at a time, which bounds the memory. It reads and writes no file."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()

    async def send_rows(self, exchange: Exchange) -> None:
        """The body is the file. The query parameter `suffix` is its name's, such as ".jsonl"."""
        exchange.check_method("POST")
        body = await read_body(exchange.request)
        suffix = exchange.request.query_params.get("suffix", "").lower()
        async with self._lock:
            content = await asyncio.to_thread(_parse_rows, body, suffix)
        await exchange.send_json(content)


def _parse_rows(body: bytearray, suffix: str) -> dict[str, Any]:
    if suffix in CODECS_BY_SUFFIX:
        raise InvalidInput("the file is compressed; decompress it first")
    if has_too_many_tokens(body, _JSON_AND_CSV_DELIMITERS):
        raise BodyTooLarge(f"the file has over {MAX_JSON_TOKENS:,} values; upload a part of it")
    dataset = parse_upload(bytes(body), suffix, MAX_DECODED_BYTES)
    rows, byte_count = [], 0
    for example in dataset.examples[:MAX_RETURNED_ROWS]:
        context = example.load_context()
        if (byte_count := byte_count + context.ByteSize()) > MAX_DECODED_BYTES:
            break
        rows.append(
            {
                "id": example.id,
                "question": example.question,
                "context": convert_message(context),
                "gold_answers": example.answers,
                "logged_answer": example.logged_answer,
            }
        )
    return {
        "rows": rows,
        "row_count": len(dataset.examples),
        "problems": dataset.problems[:_MAX_RETURNED_PROBLEMS],
        "problem_count": len(dataset.problems),
    }
