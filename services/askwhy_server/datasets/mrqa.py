"""Flattens MRQA's JSON Lines, in which a line holds one context and all its questions."""

from collections.abc import Iterable, Iterator


def flatten_mrqa_records(records: Iterable[tuple[int, object]]) -> Iterator[tuple[int, object]]:
    """Yield one numbered record for each question. Records in other layouts pass unchanged."""
    for row_number, record in records:
        match record:
            case {"header": dict(), **other_fields} if not other_fields:
                continue
            case {"qas": list(entries), "context": context}:
                for entry in entries:
                    is_record = isinstance(entry, dict)
                    yield row_number, entry | {"context": context} if is_record else entry
            case _:
                yield row_number, record
