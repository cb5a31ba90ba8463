"""Plain text as a context."""

from collections.abc import Collection, Sequence

from askwhy import limits
from askwhy.v1.types_pb2 import CONTEXT_KIND_PASSAGE, Context, Documents, Source
from askwhy_server.context.base import TextContext
from askwhy_server.context.sentences import delete_sentences, list_sentences


class PassageContext(TextContext[str]):
    kind, name, default_metric = CONTEXT_KIND_PASSAGE, "passage", "f1"

    def serialize_content(self) -> tuple[None, bytes]:
        return None, self.message.passage.encode()

    def check_content(self) -> None:
        limits.check_passage(self.message.passage)

    def decode(self) -> str:
        return self.message.passage

    def format_text(self) -> str:
        return self.message.passage

    def list_sources(self) -> list[Source]:
        return list_sentences([self.message.passage])

    def locate_sources(self, sources: Sequence[Source]) -> list[tuple[int, int]]:
        return [(source.start, source.end) for source in sources]

    def delete_sources(
        self, sources: Sequence[Source], deleted: Collection[int]
    ) -> tuple[Context, list[Source]]:
        (text,), remaining = delete_sentences([self.message.passage], sources, deleted)
        content = Context(passage=text) if text.strip() else Context(documents=Documents())
        return self.replace_content(content), remaining
