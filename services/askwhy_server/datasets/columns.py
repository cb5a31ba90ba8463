"""Maps the column names of a user's file, Ragas and DeepEval to the fields of an example."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from askwhy.errors import InvalidInput

CONTEXT_FIELDS = ("text", "table", "image")
PASSAGE_ALIASES = ("passage", "context", "paragraph")
"""The aliases of the field "text" that can hold a passage. All others hold documents."""
_GOLD_ALIASES = (
    "goldanswers goldanswer gold groundtruth groundtruths correctanswers correctanswer "
    "expectedanswers expectedanswer referenceanswers referenceanswer reference expectedoutput"
)
# Each field's normalized column names, in order of precedence. DeepEval's "context" and Ragas's
# "reference_contexts" are the ideal documents, so the retrieved ones precede them.
_ALIASES = {
    "question": "question questions questiontext query userinput input",
    "text": "passage retrievedcontexts retrievalcontext context paragraph documents contexts "
    "referencecontexts",
    "table": "table tablepath tablefile",
    "image": "image imagepath imagefile",
    "answers": f"answers answer answerstext {_GOLD_ALIASES}",
    "logged_answer": "response actualoutput",
    "system": "system systemprompt systemmessage",
    "history": "history chathistory",
    "supporting_facts": "supportingfacts",
    "id": "id questionid qid",
    "metric": "metric",
}
FIELD_BY_ALIAS = {alias: field for field in _ALIASES for alias in _ALIASES[field].split()}


class Cell(NamedTuple):
    """A field's value, and the normalized name of the column that it came from."""

    alias: str
    value: object


@lru_cache(4_096)
def normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def find_fields(names: Iterable[str]) -> set[str]:
    return {FIELD_BY_ALIAS[key] for key in map(normalize_name, names) if key in FIELD_BY_ALIAS}


def is_header(names: Iterable[str]) -> bool:
    """Return whether `names` include a question column and a context column."""
    fields = find_fields(names)
    return "question" in fields and not fields.isdisjoint(CONTEXT_FIELDS)


def has_answer_beside_gold(names: Iterable[str]) -> bool:
    """Return whether `names` include "answer" and a column such as "ground_truth"."""
    aliases = set(map(normalize_name, names))
    return "answer" in aliases and not aliases.isdisjoint(_GOLD_ALIASES.split())


def create_missing_field_error(noun: str, names: Sequence[str]) -> InvalidInput:
    """Return the error for `names` that fail `is_header`. `noun` is "column" or "field"."""
    fields = find_fields(names)
    missing = [] if "question" in fields else ["'question'"]
    if fields.isdisjoint(CONTEXT_FIELDS):
        missing.append("'passage', 'documents', 'table' or 'image'")
    actual = ", ".join(repr(name[:30]) for name in names[:10]) or "none"
    return InvalidInput(f"no {noun} {' and no '.join(missing)}; found {actual}; rename or add one")


def extract_fields(record: Mapping[str, object], is_answer_logged: bool) -> dict[str, Cell]:
    """Return the non-blank values of `record` by field name.

    If `is_answer_logged`, the column "answer" is the field "logged_answer" instead of "answers".
    """
    if not is_header(record):
        raise create_missing_field_error("field", list(record))
    values = {
        normalize_name(name): value
        for name, value in record.items()
        if value is not None and not (isinstance(value, str) and not value.strip())
    }
    fields = {}
    if is_answer_logged and "answer" in values:
        fields["logged_answer"] = Cell("answer", values.pop("answer"))
    aliases = reversed(FIELD_BY_ALIAS)  # The alias with the highest precedence is assigned last.
    return fields | {
        FIELD_BY_ALIAS[alias]: Cell(alias, values[alias]) for alias in aliases if alias in values
    }
