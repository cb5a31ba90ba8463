"""Divides each stage of an audit into chunks, which shards coordinate only through files."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Self

from msgspec import Struct

from askwhy.errors import InvalidInput
from askwhy_server.audit.concurrency import map_concurrently
from askwhy_server.audit.coverage import find_failures
from askwhy_server.audit.questions import AuditQuestion
from askwhy_server.audit.run_directory import SUMMARY_FILENAME, CorruptChunk, Record, RunDirectory
from askwhy_server.model_client.retries import InputFailure

CHUNK_SIZE = 4
# After this timeout, the process that holds a chunk's lock is assumed to be hung.
_LOCK_TIMEOUT_SECONDS = 600


class Shard(Struct, frozen=True):
    """The chunks whose index modulo `count` is `index`. The default is every chunk."""

    index: int = 0
    count: int = 1

    @classmethod
    def from_string(cls, text: str) -> Self:
        """Parse "I/N" into shard I of N, counted from 0."""
        match = re.fullmatch(r"(\d{1,6})/(\d{1,6})", text.strip())
        if not match or int(match[1]) >= int(match[2]):
            raise InvalidInput("--shard must be I/N with I from 0 to N-1, such as 0/4")
        return cls(int(match[1]), int(match[2]))


class Chunk(Struct, frozen=True):
    """Up to `CHUNK_SIZE` questions of a stage, and the file that stores their records."""

    index: int
    filename: str
    questions: Sequence[AuditQuestion]


class Stage(Struct, frozen=True):
    name: str
    """The subdirectory that stores the stage's chunks."""
    title: str
    questions: Sequence[AuditQuestion]
    cost: int
    """The approximate number of predictions per question, for the time estimate."""

    def get_chunk(self, index: int) -> Chunk:
        questions = self.questions[index * CHUNK_SIZE : (index + 1) * CHUNK_SIZE]
        return Chunk(index, f"{self.name}/{index:06}.jsonl", questions)

    def get_chunks(self) -> list[Chunk]:
        return list(map(self.get_chunk, range(math.ceil(len(self.questions) / CHUNK_SIZE))))


ChunkProcessor = Callable[[Chunk], list[Record]]


class ChunkExecutor(Struct, frozen=True):
    """Computes the chunks that `directory` lacks, on `concurrency` threads, and reads them back."""

    directory: RunDirectory
    shard: Shard
    concurrency: int

    def read_chunk(self, chunk: Chunk) -> list[Record]:
        """Read the records of `chunk`, and check that they belong to its questions."""
        records = self.directory.read_chunk(chunk.filename)
        if [record.key for record in records] != [question.key for question in chunk.questions]:
            raise CorruptChunk(self.directory.path / chunk.filename)
        return records

    def read_records(self, stage: Stage) -> Iterator[Record]:
        for chunk in stage.get_chunks():
            yield from self.read_chunk(chunk)

    def find_missing_chunks(self, stage: Stage, shard: Shard | None = None) -> list[Chunk]:
        """Return the chunks of `stage` that have no file, in `shard` (default: in all shards)."""
        chunks = stage.get_chunks()[shard.index :: shard.count] if shard else stage.get_chunks()
        return [chunk for chunk in chunks if not self.directory.has_file(chunk.filename)]

    def estimate_cost(self, stage: Stage) -> int:
        """Return the approximate number of predictions that this shard still needs for `stage`."""
        chunks = self.find_missing_chunks(stage, self.shard)
        return stage.cost * sum(len(chunk.questions) for chunk in chunks)

    def run_shard(self, stage: Stage, process_chunk: ChunkProcessor) -> None:
        self._run_chunks(self.find_missing_chunks(stage, self.shard), process_chunk)

    def run_stage(self, stage: Stage, process_chunk: ChunkProcessor) -> None:
        """Compute this shard's chunks, then all others, so that a late shard blocks nothing."""
        self.run_shard(stage, process_chunk)
        self._run_chunks(self.find_missing_chunks(stage)[::-1], process_chunk)

    def retry_unanswered(
        self, stage: Stage, process_chunk: ChunkProcessor, dependent_stages: Sequence[Stage] = ()
    ) -> None:
        """Recompute the stored chunks of `stage` that have an input without an answer.

        A chunk whose failures change is replaced, and `dependent_stages` are deleted. Shards skip
        this, because other shards may be using what it deletes.
        """

        def retry_chunk(chunk: Chunk) -> None:
            if old_failures := _list_failures(self.read_chunk(chunk)):
                records = process_chunk(chunk)
                if _list_failures(records) != old_failures:
                    self.directory.delete_file(SUMMARY_FILENAME)
                    for dependent_stage in dependent_stages:
                        for dependent_chunk in dependent_stage.get_chunks():
                            self.directory.delete_file(dependent_chunk.filename)
                    self.directory.replace_chunk(chunk.filename, records)

        if self.shard.count == 1:
            chunks = (item for item in stage.get_chunks() if self.directory.has_file(item.filename))
            map_concurrently(retry_chunk, chunks, self.concurrency)

    def _run_chunks(self, chunks: Sequence[Chunk], process_chunk: ChunkProcessor) -> None:
        def run_chunk(chunk: Chunk, timeout_seconds: float = 0) -> None:
            with self.directory.acquire_lock(chunk.filename, timeout_seconds) as is_available:
                has_timed_out = timeout_seconds and not is_available
                if (is_available or has_timed_out) and not self.directory.has_file(chunk.filename):
                    self.directory.write_chunk(chunk.filename, process_chunk(chunk))

        map_concurrently(run_chunk, chunks, self.concurrency)
        for chunk in chunks:  # Wait for the chunks that other processes have locked.
            if not self.directory.has_file(chunk.filename):
                run_chunk(chunk, _LOCK_TIMEOUT_SECONDS)


def _list_failures(records: Sequence[Record]) -> set[InputFailure]:
    """Return the inputs of `records` without an answer. An empty question needs none."""
    failures = {(record.key, record.refusal_type) for record in records if record.refusal}
    return {
        *failures,
        *(item for record in records for item in find_failures(record.report) if item[0]),
    }
