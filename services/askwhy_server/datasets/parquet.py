"""Reads the rows of a Parquet file as records with the value types of `parse_json`."""

import math
from collections.abc import Iterator

from askwhy.errors import InvalidInput
from askwhy_server.context.tables.rows import check_limit
from askwhy_server.datasets.builder import check_row_count
from askwhy_server.datasets.columns import (
    create_missing_field_error,
    find_fields,
    is_header,
)

_SIGNATURE = b"PAR1"
_BATCH_SIZE = 256


def is_parquet(data: bytes) -> bool:
    """Return whether `data` starts with Parquet's signature and a page header, not with text."""
    return data.startswith(_SIGNATURE) and data[4:5] < b" "


def parse_parquet_records(data: bytes, max_bytes: int) -> Iterator[tuple[int, object]]:
    """Yield (1-based row number, record) for each row. Only recognized columns are decoded."""
    import pyarrow.parquet  # Deferred: only this format needs the large library.

    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data))
        check_row_count(file.metadata.num_rows)
        names = file.schema_arrow.names
        if not (is_header(names) or "qas" in names):
            raise create_missing_field_error("column", names)
        columns = [name for name in names if find_fields([name]) or name == "qas"]
        row_number = byte_count = 0
        for batch in file.iter_batches(_BATCH_SIZE, columns=columns, use_threads=False):
            check_limit(byte_count := byte_count + batch.nbytes, max_bytes, "decoded bytes")
            for record in batch.to_pylist():
                yield (row_number := row_number + 1), _convert_value(record)
    except InvalidInput:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InvalidInput(f"not a readable Parquet file: {str(error)[:200]}") from None


def _convert_value(value: object) -> object:
    match value:
        case None | str() | bool() | bytes():
            return value
        case list() | tuple():
            return list(map(_convert_value, value))
        case dict():
            return {name: _convert_value(item) for name, item in value.items()}
        case float():  # pandas stores an integer column as floats if it has missing values.
            return None if math.isnan(value) else str(value).removesuffix(".0")
    return str(value).removesuffix(" 00:00:00")
