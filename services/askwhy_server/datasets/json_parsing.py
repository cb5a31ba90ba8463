"""Parses JSON documents and JSON Lines, keeping numbers as strings."""

import json
import re
import sys
from collections.abc import Iterator
from typing import Any

from askwhy.errors import InvalidInput

# str.splitlines would also split at characters that JSON allows inside a string.
LINE_BREAK = re.compile(r"\r\n?|\n")


def _compact_vqa_answer(record: dict[str, Any]) -> object:
    """Replace a VQA answer record by its interned text: an annotations file has millions."""
    if "answer_id" in record and "answer_confidence" in record and len(record) <= 4:
        return sys.intern(str(record.get("answer", "")))
    return record


# Numbers stay strings, so that an answer or id of 1.50 is unchanged. pandas writes null as NaN.
_DECODER = json.JSONDecoder(
    object_hook=_compact_vqa_answer,
    parse_int=str,
    parse_float=str,
    parse_constant=lambda name: None if name == "NaN" else name,
    strict=False,
)


def parse_json(text: str, *, report_line: bool = True) -> Any:
    """Parse `text`, or raise InvalidInput with the column and, if `report_line`, the line."""
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if report_line else ""
        cause = error.msg.removesuffix(" at")
        raise InvalidInput(f"not valid JSON: {cause} at {line}column {error.colno}") from None
    except RecursionError:
        raise InvalidInput("the JSON is nested too deeply") from None


def parse_json_lines(text: str) -> Iterator[tuple[int, object]]:
    """Yield (line number, parsed value or InvalidInput) for each record of `text`.

    A record is one line or, as jq prints it, the lines from an unindented "{" to the next "}".
    """
    lines = enumerate(LINE_BREAK.split(text), 1)
    for line_number, line in lines:
        record_lines = [line.rstrip()]
        if record_lines == ["{"]:
            for _, next_line in lines:
                record_lines.append(next_line)
                if next_line.startswith("}"):
                    break
        if record := "\n".join(record_lines).removeprefix("\ufeff").removesuffix(","):
            try:
                yield line_number, parse_json(record, report_line=False)
            except InvalidInput as error:
                yield line_number, error


def get_field[T](record: object, name: str, field_type: type[T]) -> T:
    """Return `record[name]`, or raise InvalidInput unless it is a `field_type` (list or str)."""
    value = record.get(name) if isinstance(record, dict) else None
    if not isinstance(value, field_type):
        type_name = "a list" if field_type is list else "text"
        raise InvalidInput(f"{name!r} is missing or not {type_name}")
    return value
