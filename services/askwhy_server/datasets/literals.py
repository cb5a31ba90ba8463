"""Parses a list or dict that a program printed into a spreadsheet cell."""

import ast
import re
import warnings
from collections import deque

from askwhy.errors import InvalidInput
from askwhy_server.datasets.json_parsing import parse_json

# pandas and Hugging Face write a value's repr. NumPy's repr has no commas, so ast.literal_eval on
# the whole cell would concatenate ['a' 'b'] into one string.
_TOKEN = re.compile(
    r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d[\d.]*+(?:e[-+]?\d+)?|[\w.]++\(?|[^\s,]""",
    re.DOTALL,
)
_CONSTANTS = {"None": None, "nan": None, "True": True, "False": False}


def parse_cell(cell: str) -> object:
    """Parse a list or dict in JSON, Python or NumPy syntax. Return any other `cell` unchanged.

    Numbers stay strings. `array(x)` is `x`, and `Document(id='a')` is `{"id": "a"}`. Raises
    InvalidInput if a string literal has an invalid escape sequence.
    """
    text = cell.strip()
    if text[:1] + text[-1:] not in ("[]", "{}"):
        return cell
    try:
        return parse_json(text)
    except InvalidInput:
        tokens = deque(_TOKEN.findall(text))
    try:
        value = _parse_value(tokens)
    except (LookupError, RecursionError):
        return cell
    return cell if tokens else value


def _parse_value(tokens: deque[str]) -> object:
    """Consume one value from `tokens`. Raise LookupError if they do not start with one."""
    token = tokens.popleft()
    if token[0] in "'\"" and len(token) > 1:
        return _parse_string(token)
    if token in ("[", "("):
        return _parse_items(tokens, "]" if token == "[" else ")")[0]
    if token == "{":
        items, fields = _parse_items(tokens, "}")
        if items:
            raise LookupError("a set is not a supported value")
        return fields
    if token.endswith("("):
        arguments, keywords = _parse_items(tokens, ")")
        return arguments[0] if arguments else keywords
    return token if token.removeprefix("-")[:1].isdigit() else _CONSTANTS[token]


def _parse_items(tokens: deque[str], closing: str) -> tuple[list[object], dict[str, object]]:
    """Consume `tokens` through `closing`, and return the positional and the named values."""
    items: list[object] = []
    fields: dict[str, object] = {}
    while tokens[0] != closing:
        if closing != "]" and tokens[1] in (":", "="):
            name, _ = tokens.popleft().strip("'\""), tokens.popleft()
            fields[name] = tokens.popleft() if name == "dtype" else _parse_value(tokens)
        else:
            items.append(_parse_value(tokens))
    tokens.popleft()
    return items, fields


def _parse_string(literal: str) -> object:
    try:
        with warnings.catch_warnings(action="ignore"):  # Unknown escape sequences are preserved.
            return ast.literal_eval(literal.replace("\n", r"\n").replace("\r", r"\r"))
    except (SyntaxError, ValueError):
        raise InvalidInput('a cell has a malformed list; write it as ["one", "two"]') from None
