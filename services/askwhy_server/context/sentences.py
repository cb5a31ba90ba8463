"""The sentences of a passage or of documents, as sources."""

from collections.abc import Collection, Sequence

from askwhy import limits
from askwhy.errors import InvalidContext
from askwhy.v1.types_pb2 import Source
from askwhy_server.text.segmentation import find_sentence_spans


def list_sentences(texts: Sequence[str]) -> list[Source]:
    """`Source.document_index` is the index in `texts`."""
    sources: list[Source] = []
    for index, text in enumerate(texts):
        spans = find_sentence_spans(text)
        sentence_count = len(sources) + len(spans)
        limits.check_size(
            "the context", sentence_count, limits.MAX_SOURCES, "sentences", InvalidContext
        )
        sources += [Source(document_index=index, start=a, end=b, text=text[a:b]) for a, b in spans]
    return sources


def delete_sentences(
    texts: Sequence[str], sources: Sequence[Source], deleted: Collection[int]
) -> tuple[list[str], list[Source]]:
    """Remove the `deleted` indices of `sources`, which are all sentences of `texts` in order.

    Returns the new texts, and the other sources with their new offsets. Where a sentence was, the
    separator with more line breaks stays, so that paragraphs do not merge.
    """
    new_texts, remaining = [""] * len(texts), []
    document_index, position, separator = -1, 0, ""
    for index, source in enumerate(sources):
        text = texts[source.document_index]
        if source.document_index != document_index:
            document_index, position, separator = source.document_index, source.start, ""
            new_texts[document_index] = text[: source.start]
        separator = max(text[position : source.start], separator, key=lambda gap: gap.count("\n"))
        position = source.end
        if index not in deleted:
            prefix = new_texts[document_index]
            prefix += separator if prefix.strip() else ""
            start, end = len(prefix), len(prefix) + source.end - source.start
            remaining.append(Source(document_index=document_index, start=start, end=end))
            is_last = (
                index + 1 == len(sources) or sources[index + 1].document_index != document_index
            )
            new_texts[document_index] = (
                prefix + text[source.start : None if is_last else source.end]
            )
            separator = ""
    return new_texts, remaining
