import bz2
import gzip
import lzma

import pytest

from askwhy.errors import InvalidInput
from askwhy_server.datasets.compression import read_data_file

pytestmark = pytest.mark.parametrize(
    ("suffix", "codec"), [(".gz", gzip), (".BZ2", bz2), (".xz", lzma)]
)


def test_size_limit_applies_to_decompressed_bytes(tmp_path, suffix, codec):
    path, content = tmp_path / f"data{suffix}", b"a" * 100_000
    path.write_bytes(codec.compress(content))
    assert read_data_file(path, 100_000) == content
    with pytest.raises(InvalidInput, match="decompresses to more than the limit of 99,999 bytes"):
        read_data_file(path, 99_999)


def test_concatenated_streams_are_all_read(tmp_path, suffix, codec):
    path = tmp_path / f"data{suffix}"
    path.write_bytes(codec.compress(b"first ") + codec.compress(b"second"))
    assert read_data_file(path) == b"first second"


def test_missing_file_reports_the_os_error(tmp_path, suffix, codec):
    with pytest.raises(InvalidInput, match=f"data{suffix}': No such file"):
        read_data_file(tmp_path / f"data{suffix}")
