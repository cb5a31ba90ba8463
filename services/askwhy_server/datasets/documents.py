"""Parses a row's documents and chat history, from JSON values and from spreadsheet cells."""

import re

from askwhy.errors import InvalidInput
from askwhy_server.datasets.columns import PASSAGE_ALIASES, Cell
from askwhy_server.datasets.dataset import ChatMessage, Document
from askwhy_server.datasets.hotpotqa import join_sentences, parse_paragraphs
from askwhy_server.datasets.literals import parse_cell

_LIST_START = re.compile(r"""\s*\[[\s\[]*(?:['"{]|\w+\()""")
_DOCUMENTS_START = re.compile(rf"""{_LIST_START.pattern}|\s*(?:\[\s*\]|\{{['"]title['"])""")
# DeepEval exports a list joined by "|". A Markdown table's bars are next to a space or a rule.
_DEEPEVAL_SEPARATOR = re.compile(r"(?<=[^\s|:-])\|(?=[^\s|:-])")


def parse_text_context(cell: Cell, is_deepeval: bool) -> str | tuple[Document, ...]:
    """Return the passage or the documents in `cell`.

    If `is_deepeval`, text that is not a printed list is split at DeepEval's separator.
    """
    if not isinstance(text := cell.value, str):
        return _parse_documents(text)
    can_be_passage = cell.alias in PASSAGE_ALIASES
    try:
        if _DOCUMENTS_START.match(text) and not isinstance(value := parse_cell(text), str):
            return _parse_documents(value)
        if _LIST_START.match(text):
            raise InvalidInput("the list of documents is malformed or truncated; export it as JSON")
    except InvalidInput:
        if not can_be_passage:
            raise
    if is_deepeval:
        return tuple(map(Document, _DEEPEVAL_SEPARATOR.split(text)))
    return text if can_be_passage else (Document(text),)


def _parse_documents(value: object) -> tuple[Document, ...]:
    if paragraphs := parse_paragraphs(value):
        return tuple(Document(join_sentences(texts), title=title) for title, texts in paragraphs)
    if not isinstance(value, list):
        raise InvalidInput("the context must be text, or a list of documents")
    return tuple(_parse_document(index, item) for index, item in enumerate(value))


def _parse_document(index: int, item: object) -> Document:
    match item:
        case str():
            return Document(item)
        case {"text": str(text)} | {"content": str(text)} | {"page_content": str(text)}:
            assert isinstance(item, dict)
            return Document(text, str(item.get("id") or ""), str(item.get("title") or ""))
    raise InvalidInput(f"documents[{index}] must be text, or an object with 'text'")


def parse_history(value: object) -> tuple[ChatMessage, ...]:
    """Return the messages in `value`, a list or a printed list. Roles are validated later."""
    turns = parse_cell(value) if isinstance(value, str) else value
    if not isinstance(turns, list):
        raise InvalidInput('history must be a list such as [{"role": "user", "content": "Hi"}]')
    messages = []
    for index, turn in enumerate(turns):
        match turn:
            case {"role": str(role), "content": str(content)}:
                messages.append(ChatMessage(role.strip().lower(), content))
            case _:
                raise InvalidInput(f"history[{index}] must be an object with 'role' and 'content'")
    return tuple(messages)
