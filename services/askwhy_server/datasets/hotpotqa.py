"""Parses HotpotQA's paragraphs and supporting facts, in the official and Hugging Face layouts."""

from collections.abc import Sequence

from askwhy.errors import InvalidInput
from askwhy_server.datasets.dataset import Evidence
from askwhy_server.datasets.literals import parse_cell

type Paragraph = tuple[str, list[str]]
"""A title, and sentences that include the spaces between them."""


def parse_paragraphs(context: object) -> list[Paragraph]:
    """Return the non-blank paragraphs of `context`, or [] unless it is in HotpotQA's layout."""
    paragraphs = []
    for pair in _list_pairs(context, "sentences"):
        match pair:
            case [str(title), list(sentences)] if all(isinstance(s, str) for s in sentences):
                if join_sentences(sentences):
                    paragraphs.append((title, sentences))
            case _:
                return []
    return paragraphs


def join_sentences(sentences: Sequence[str]) -> str:
    return "".join(sentences).strip()


def locate_supporting_facts(context: object, supporting_facts: object) -> tuple[Evidence, ...]:
    """Return the span of each supporting fact in the documents that `context` is read as.

    A fact that `context` lacks, as is usual in the full-wiki setting, has no span.
    """
    paragraphs = parse_paragraphs(parse_cell(context) if isinstance(context, str) else context)
    if not paragraphs:
        return ()
    if isinstance(supporting_facts, str):
        supporting_facts = parse_cell(supporting_facts)
    facts = set()
    for pair in _list_pairs(supporting_facts, "sent_id"):
        match pair:
            case [str(title), str(sentence_index)]:
                facts.add((title, sentence_index))
            case _:
                raise InvalidInput("supporting_facts must be a list of [title, sentence index]")
    evidence = []
    for document_index, (title, sentences) in enumerate(paragraphs):
        for index, sentence in enumerate(sentences):
            if (title, str(index)) in facts and sentence.strip():
                end = len(join_sentences(sentences[: index + 1]))
                evidence.append(Evidence(document_index, end - len(sentence.strip()), end))
    return tuple(evidence)


def _list_pairs(value: object, key: str) -> list[object]:
    """Convert Hugging Face's parallel lists "title" and `key` to the official list of pairs."""
    if isinstance(value, dict):
        titles, items = value.get("title"), value.get(key)
        if isinstance(titles, list) and isinstance(items, list) and len(titles) == len(items):
            return list(zip(titles, items, strict=True))
    return value if isinstance(value, list) else [value]
