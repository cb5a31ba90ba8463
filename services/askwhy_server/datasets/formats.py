"""Detects a data file's format from its content and dispatches to that format's reader."""

import hashlib
import os.path
import re
from pathlib import Path

from askwhy.errors import InvalidInput
from askwhy_server.context.tables.sheet import decode_utf8, is_workbook
from askwhy_server.datasets.clevr import is_clevr, read_clevr
from askwhy_server.datasets.compression import MAX_DATA_BYTES, get_uncompressed_name, read_data_file
from askwhy_server.datasets.daquar import is_daquar, read_daquar
from askwhy_server.datasets.dataset import Dataset
from askwhy_server.datasets.json_parsing import parse_json, parse_json_lines
from askwhy_server.datasets.parquet import is_parquet, parse_parquet_records
from askwhy_server.datasets.sheet_records import parse_sheet_records
from askwhy_server.datasets.squad import read_squad
from askwhy_server.datasets.user_data import read_user_data
from askwhy_server.datasets.vqa import read_vqa
from askwhy_server.datasets.wtq import is_wtq, read_wtq

_JSON_START = re.compile(r"\s*(\{|\[\s*[\[\]{\"\d])")


def read_dataset(path: Path) -> Dataset:
    """Read the data file at `path`, in any format that docs/data.md lists.

    Invalid rows are skipped and reported in `Dataset.problems`.

    Raises:
        InvalidInput: the file is unreadable or malformed, or has no valid row.
    """
    data = read_data_file(path)
    try:
        # An absolute path keeps examples valid after os.chdir. Symbolic links are not resolved,
        # because image paths are relative to the link, as in a Hugging Face cache.
        absolute_path = Path(os.path.abspath(path))  # noqa: PTH100
        suffix = Path(get_uncompressed_name(path)).suffix
        return _parse_dataset(data, suffix, absolute_path, MAX_DATA_BYTES)
    except InvalidInput as error:
        raise InvalidInput(f"{path}: {error}") from None


def parse_upload(data: bytes, suffix: str, max_decoded_bytes: int) -> Dataset:
    """Like `read_dataset`, without any disk access: a row that names a file is invalid."""
    return _parse_dataset(data, suffix, None, max_decoded_bytes)


def _require_path(path: Path | None) -> Path:
    if path is None:
        raise InvalidInput("this data set needs its table or image files, which an upload lacks")
    return path


def _parse_dataset(data: bytes, suffix: str, path: Path | None, max_decoded_bytes: int) -> Dataset:
    digest, directory = hashlib.sha256(data).hexdigest(), path and path.parent
    if is_parquet(data):
        return read_user_data(
            parse_parquet_records(data, max_decoded_bytes), directory, digest, "row"
        )
    if is_clevr(data):
        return read_clevr(data, _require_path(path), digest)
    if not is_workbook(data):
        text, is_json_lines = decode_utf8(data), suffix in (".jsonl", ".ndjson")
        if is_json_lines or suffix == ".json" or _JSON_START.match(text):
            return _parse_json_dataset(text, path, digest, is_json_lines=is_json_lines)
        if is_wtq(text[:4096]):
            return read_wtq(text, _require_path(path), digest)
        if is_daquar(text[:4096]):
            return read_daquar(text, _require_path(path), digest)
    return read_user_data(parse_sheet_records(data, max_decoded_bytes), directory, digest)


def _parse_json_dataset(
    text: str, path: Path | None, digest: str, *, is_json_lines: bool
) -> Dataset:
    directory = path and path.parent
    try:
        document = parse_json(text)
    except InvalidInput:
        if is_json_lines or re.search(r"\}[ \t]*[\r\n]\s*\{", text) or not text.strip():
            return read_user_data(parse_json_lines(text), directory, digest)
        raise
    match document:
        case {"data": list(articles)} if _has_record_with_key(articles, "paragraphs"):
            return read_squad(articles, digest)
        case {"questions": list(records)} if _has_record_with_key(records, "image_id"):
            return read_vqa(document, _require_path(path), digest)
        case {"annotations": list()} if "question" not in document:
            raise InvalidInput("this is an annotations file; pass the corresponding questions file")
        case list(records) | {"data": list(records)} | {"questions": list(records)}:
            return read_user_data(enumerate(records, 1), directory, digest, "question")
    return read_user_data([(1, document)], directory, digest)


def _has_record_with_key(records: list[object], key: str) -> bool:
    return any(isinstance(record, dict) and key in record for record in records)
