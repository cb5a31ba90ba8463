"""Validation, id assignment and row error reporting, shared by the readers of all formats."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from askwhy import limits
from askwhy.errors import InvalidInput
from askwhy_server.context.tables.rows import check_limit
from askwhy_server.datasets.dataset import Dataset, Example
from askwhy_server.datasets.metrics import Metric
from askwhy_server.datasets.sidecar_files import FileFinder

MAX_ROWS = 1_000_000


def check_row_count(row_count: int) -> None:
    """Raise InvalidInput if a data file with `row_count` questions exceeds `MAX_ROWS`."""
    check_limit(row_count, MAX_ROWS, "rows")


class DatasetBuilder:
    """Accumulates the examples of a file with `row_count` rows, which must be within the limit.

    `row_unit`, such as "line" (default) or "question", labels the row numbers.
    """

    def __init__(self, row_count: int, row_unit: str = "line") -> None:
        check_row_count(row_count)
        self.examples: list[Example] = []
        self._row_errors: list[str] = []
        self._row_unit, self._row_number = row_unit, 0
        self._used_ids: set[str] = set()
        self._interned_passages: dict[str, str] = {}
        self._resolved_paths: dict[Path, Path] = {}
        self._finder = FileFinder()

    @contextmanager
    def process_row(self, row_number: int) -> Iterator[None]:
        """Record an InvalidInput raised in the block as the error of `row_number`, and continue."""
        self._row_number = row_number
        try:
            yield
        except InvalidInput as error:
            self._row_errors.append(f"{self._row_unit} {row_number}: {error}")

    def add_example(self, example: Example) -> None:
        """Validate and append `example`. An empty or duplicate id gets the current row number."""
        limits.check_question(example.question)
        if (passage := example.passage) is not None:
            limits.check_passage(passage)
            passage = self._interned_passages.setdefault(passage, passage)
        texts = (example.id, example.question, passage or "", *(example.answers or ()))
        try:
            "".join((*texts, example.logged_answer or "")).encode()
            if example.documents or example.system or example.history:
                # This checks the limits and roles, without reading a table or an image file.
                documents = example.documents or ()
                replace(
                    example, passage=None, table=None, image=None, documents=documents
                ).load_context()
        except UnicodeError:
            raise InvalidInput(r"the text has an unpaired \u surrogate; remove it") from None
        row_id = example.id or f"{self._row_unit}-{self._row_number}"
        while row_id in self._used_ids:
            row_id = f"{row_id}#{self._row_number}"
        table = example.table and self._resolve_file(example.table, "table", limits.MAX_TABLE_BYTES)
        image = example.image and self._resolve_file(example.image, "image", limits.MAX_IMAGE_BYTES)
        self._used_ids.add(row_id)
        self.examples.append(replace(example, id=row_id, passage=passage, table=table, image=image))

    def build_dataset(
        self, metric: Metric, digest: str, accepts_free_text: bool = False
    ) -> Dataset:
        """Return the dataset, or raise InvalidInput if no row was valid."""
        if self.examples:
            return Dataset(self.examples, self._row_errors, metric, digest, accepts_free_text)
        if self._row_errors:
            raise InvalidInput(f"no row is usable; {self._row_errors[0]}")
        raise InvalidInput("the file contains no questions")

    def _resolve_file(self, path: Path, kind: str, max_bytes: int) -> Path:
        if path not in self._resolved_paths:
            if not ((file := self._finder.find_path(path)) and file.is_file()):
                raise InvalidInput(f"there is no {kind} file {str(path)[-200:]!r}")
            limits.check_size(f"{kind} {path.name!r}", file.stat().st_size, max_bytes, "bytes")
            self._resolved_paths[path] = file
        return self._resolved_paths[path]
