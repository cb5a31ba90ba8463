"""What a page displays of a context."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from askwhy.rendering.markup import encode_jpeg_url
from askwhy.v1.attribution_pb2 import Explanation
from askwhy.v1.types_pb2 import Document


@dataclass(frozen=True)
class DecodedContext:
    """At most one of a passage, documents, a table and an image."""

    passage: str = ""
    documents: Sequence[Document] = ()
    columns: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    image_url: str | None = None
    map_urls: Mapping[int, str] = field(default_factory=dict)
    """The image under each module's attention map, by the module's 1-based step number."""

    @classmethod
    def from_explanation(cls, explanation: Explanation) -> Self:
        """Rebuild the context from the sources. Spaces replace the text between sentences."""
        if explanation.image_preview:
            return cls(image_url=encode_jpeg_url(explanation.image_preview))
        if explanation.columns:
            lines = (source.text.split(" | ") for source in explanation.sources)
            rows = [[cell.replace("\\|", "|") for cell in cells] for cells in lines]
            return cls(columns=explanation.columns, rows=rows)
        texts = [""] * max(1, len(explanation.documents))
        for source in explanation.sources:
            index = source.document_index
            texts[index] = texts[index].ljust(source.start) + source.text
        if not explanation.documents:
            return cls(passage=texts[0])
        pairs = zip(explanation.documents, texts, strict=True)
        return cls(documents=[Document(id=d.id, title=d.title, text=text) for d, text in pairs])
