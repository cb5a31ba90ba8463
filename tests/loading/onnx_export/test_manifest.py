import json
import shutil

import pytest

from askwhy.errors import InvalidInput
from askwhy_server.inference.backends.onnx_format import WEIGHTS_FILENAME
from askwhy_server.inference.config import ModelSettings
from askwhy_server.loading.loader import load_model
from askwhy_server.loading.onnx_export.manifest import FORMAT, MANIFEST_FILENAME


@pytest.fixture
def export_directory(onnx_export, tmp_path):
    """A writable copy of the tiny DistilBERT's export."""
    return shutil.copytree(onnx_export("distilbert"), tmp_path / "export")


def assert_load_fails(export_directory, expected_message):
    with pytest.raises(InvalidInput, match=expected_message):
        load_model(str(export_directory), ModelSettings(backend="onnx"))


@pytest.mark.parametrize("filename", [WEIGHTS_FILENAME, "slopes.onnx", "tokenizer.json"])
def test_error_names_the_modified_or_missing_file(filename, export_directory):
    path = export_directory / filename
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    assert_load_fails(export_directory, f"damaged: {filename} has changed")
    path.unlink()
    assert_load_fails(export_directory, f"damaged: {filename} is missing")


@pytest.mark.parametrize("text", ["", "[]", '{"format": 1}', '{"format": "one"}', "\xff"])
def test_malformed_manifest_is_rejected(text, export_directory):
    (export_directory / MANIFEST_FILENAME).write_text(text, "latin-1")
    assert_load_fails(export_directory, f"damaged: {MANIFEST_FILENAME} cannot be read")


def test_newer_format_version_is_rejected(export_directory):
    manifest = {"format": FORMAT + 1, "new": True}
    (export_directory / MANIFEST_FILENAME).write_text(json.dumps(manifest))
    assert_load_fails(export_directory, f"export format {FORMAT + 1}.*upgrade askwhy")
