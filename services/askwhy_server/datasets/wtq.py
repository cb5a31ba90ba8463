"""Reads WikiTableQuestions: a TSV file of questions in data/, with its tables in csv/."""

import csv
import io
import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from askwhy.errors import InvalidInput
from askwhy.limits import MAX_TABLE_BYTES
from askwhy.v1.types_pb2 import Context, Table
from askwhy_server.context.tables import ParsedTable
from askwhy_server.context.tables.sheet import decode_utf8
from askwhy_server.datasets.builder import DatasetBuilder
from askwhy_server.datasets.compression import (
    CODECS_BY_SUFFIX,
    get_uncompressed_name,
    read_data_file,
)
from askwhy_server.datasets.dataset import Dataset, Example
from askwhy_server.datasets.json_parsing import LINE_BREAK
from askwhy_server.datasets.metrics import METRICS
from askwhy_server.datasets.metrics.denotations import format_items
from askwhy_server.datasets.sidecar_files import FileFinder

_COLUMNS = ["id", "utterance", "context", "targetValue"]
_ESCAPES = {r"\n": "\n", r"\p": "|", "\\\\": "\\"}


@dataclass(frozen=True, slots=True)
class _WtqExample(Example):
    def load_context(self) -> Context:
        """Send the table as `Table.csv`, which bypasses delimiter and header detection."""
        assert self.table is not None
        return Context(table=Table(csv=_convert_table(read_data_file(self.table, MAX_TABLE_BYTES))))


def is_wtq(prefix: str) -> bool:
    """Return whether `prefix` starts with the header of a WikiTableQuestions TSV file."""
    return LINE_BREAK.split(prefix, 1)[0].split("\t")[: len(_COLUMNS)] == _COLUMNS


def read_wtq(text: str, path: Path, digest: str) -> Dataset:
    """Parse `text`, the content of `path`. A canonical answer becomes a second gold answer."""
    rows = _parse_tsv(text)[1:]
    builder, finder = DatasetBuilder(len(rows)), FileFinder()
    canonical_answers = _read_canonical_answers(text, path)
    # `path` is in data/ or tagged/data/, and table paths are relative to the dataset's root.
    roots = (path.parent.parent, path.parent, path.parent.parent.parent)
    root = next((root for root in roots if finder.find_path(root / "csv")), roots[0])
    for line_number, cells in rows:
        with builder.process_row(line_number):
            if len(cells) < len(_COLUMNS):
                raise InvalidInput(f"expected {len(_COLUMNS)} tab-separated fields")
            row_id, utterance, table_name, target = cells[: len(_COLUMNS)]
            fields = (target, canonical_answers.get(row_id, ""))
            targets = (format_items(map(_unescape_field, field.split("|"))) for field in fields)
            answers = tuple(dict.fromkeys(filter(None, targets))) or None
            paths = [Path(f"{root / table_name}{suffix}") for suffix in ("", *CODECS_BY_SUFFIX)]
            table = finder.find_first(paths) or paths[0]
            question = _unescape_field(utterance)
            builder.add_example(_WtqExample(row_id, question, answers, table=table))
    return builder.build_dataset(METRICS["wtq"], digest)


def _parse_tsv(text: str) -> list[tuple[int, list[str]]]:
    lines = enumerate(LINE_BREAK.split(text), 1)
    return [(line_number, line.split("\t")) for line_number, line in lines if line.strip()]


def _read_canonical_answers(text: str, path: Path) -> dict[str, str]:
    """Return the targetCanon column of `text` and of tagged/data/*.tagged, by question id."""
    tagged_texts = [
        decode_utf8(read_data_file(file))
        for file in FileFinder().list_directory(path.parent.parent / "tagged/data").values()
        # macOS writes "._NAME" metadata files on non-native file systems.
        if get_uncompressed_name(file).endswith(".tagged") and not file.name.startswith(".")
    ]
    answers: dict[str, str] = {}
    for content in (*tagged_texts, text):
        header, *rows = [cells for _, cells in _parse_tsv(content)] or [[]]
        if "targetCanon" in header:
            index = header.index("targetCanon")
            answers.update((cells[0], cells[index]) for cells in rows if len(cells) > index)
    return answers


def _unescape_field(field: str) -> str:
    return re.sub(r"\\[np\\]", lambda match: _ESCAPES[match[0]], field)


@lru_cache(16)
def _convert_table(data: bytes) -> str:
    """Convert CSV with backslash escapes to standard CSV."""
    try:
        lines = io.StringIO(decode_utf8(data), newline="")
        header, *rows = list(csv.reader(lines, escapechar="\\")) or [[]]
    except csv.Error as error:
        raise InvalidInput(f"table: {error}; download the file again") from None
    return ParsedTable(header, rows).to_message().csv
