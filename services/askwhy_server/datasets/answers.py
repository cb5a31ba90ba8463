"""Parses gold answers from JSON values and from spreadsheet cells."""

from askwhy.errors import InvalidInput
from askwhy_server.datasets.literals import parse_cell


def parse_answers(value: object) -> tuple[str, ...] | None:
    """Return the non-blank answers in `value`: None if it is missing, () for an empty list."""
    if isinstance(value, str):
        value = parse_cell(value.strip())
    if value is None or value == "":
        return None
    return tuple(answer for answer in _flatten_answers(value) if answer.strip())


def _flatten_answers(value: object) -> list[str]:
    match value:
        case str():
            return [value]
        case bool():
            return [str(value).lower()]
        case list():
            return [text for item in value if item is not None for text in _flatten_answers(item)]
        case {"text": nested_value} | {"answer": nested_value}:
            return _flatten_answers(nested_value)
    raise InvalidInput("answers must be text, a list of texts, or an object with 'text'")
