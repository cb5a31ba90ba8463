"""Retrieved documents as a context."""

import json
from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import accumulate

from askwhy import limits
from askwhy.v1.types_pb2 import CONTEXT_KIND_DOCUMENTS, Context, Document, Documents, Source
from askwhy_server.context.base import TextContext
from askwhy_server.context.sentences import delete_sentences, list_sentences

_SEPARATOR = "\n\n"


class DocumentsContext(TextContext[str]):
    """A model reads the documents joined by a blank line, each after its title's line."""

    kind, name, default_metric = CONTEXT_KIND_DOCUMENTS, "documents", "f1"

    def serialize_content(self) -> tuple[None, bytes]:
        fields = [(item.id, item.title, item.text) for item in self.message.documents.items]
        return None, json.dumps(fields).encode()

    def check_content(self) -> None:
        limits.check_documents(self.message.documents)

    def decode(self) -> str:
        return self.format_text()

    def format_text(self) -> str:
        return _SEPARATOR.join(map(_format_document, self.message.documents.items))

    @cached_property
    def text_spans(self) -> list[tuple[int, int]]:
        """The start and end of each document's text in `format_text()`."""
        items = self.message.documents.items
        ends = accumulate(len(_format_document(item)) + len(_SEPARATOR) for item in items)
        pairs = zip(items, (end - len(_SEPARATOR) for end in ends), strict=True)
        return [(end - len(item.text), end) for item, end in pairs]

    def list_sources(self) -> list[Source]:
        return list_sentences([item.text for item in self.message.documents.items])

    def list_titles(self) -> list[Source]:
        """Each title's line, at negative offsets from its document's text."""
        items = enumerate(self.message.documents.items)
        return [Source(document_index=i, start=-len(d.title) - 1) for i, d in items if d.title]

    def locate_sources(self, sources: Sequence[Source]) -> list[tuple[int, int]]:
        starts = dict(enumerate(start for start, _ in self.text_spans))
        offsets = (starts.get(source.document_index, 0) for source in sources)
        return [
            (offset + s.start, offset + s.end) for offset, s in zip(offsets, sources, strict=True)
        ]

    def delete_sources(
        self, sources: Sequence[Source], deleted: Collection[int]
    ) -> tuple[Context, list[Source]]:
        """A document that loses all its sentences is removed, with its title."""
        items = self.message.documents.items
        texts, remaining = delete_sentences([item.text for item in items], sources, deleted)
        documents, new_indices = Documents(), {}
        for index, (item, text) in enumerate(zip(items, texts, strict=True)):
            if text.strip():
                new_indices[index] = len(documents.items)
                documents.items.add(id=item.id, title=item.title, text=text)
        for source in remaining:
            source.document_index = new_indices[source.document_index]
        return self.replace_content(Context(documents=documents)), remaining


def _format_document(document: Document) -> str:
    return f"{document.title}\n{document.text}" if document.title else document.text
