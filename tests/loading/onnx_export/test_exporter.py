import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import onnx
import pytest

from askwhy.errors import InvalidInput
from askwhy_server.inference.backends.onnx_format import WEIGHTS_FILENAME
from askwhy_server.loading.onnx_export import exporter, graphs, tracing
from askwhy_server.loading.onnx_export.exporter import export_model
from askwhy_server.loading.onnx_export.manifest import FORMAT, Manifest

FAMILIES = ["distilbert", "roberta", "blip"]


def read_tree(directory):
    """Map each path under `directory` to its bytes, or to False if it is a directory."""
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.fixture
def stub_conversion(onnx_export, monkeypatch):
    """Replace the slow ONNX conversion with a copy of the graphs of DistilBERT with seed 0."""
    source_directory = onnx_export("distilbert")

    def copy_graph(writer, graph_name, trace):
        for filename in (f"{graph_name}.onnx", WEIGHTS_FILENAME):
            shutil.copy(source_directory / filename, writer.directory)

    monkeypatch.setattr(tracing, "trace_graph", lambda *_: None)
    monkeypatch.setattr(graphs.GraphWriter, "write", copy_graph)


@pytest.fixture
def existing_export(onnx_export, tmp_path):
    directory = shutil.copytree(onnx_export("distilbert"), tmp_path / "out")
    replace(Manifest.read(directory), source="previous-model").write(directory)
    return directory


def test_blip_export_contains_all_graphs(onnx_export):
    manifest = Manifest.read(onnx_export("blip"))
    assert set(manifest.graphs) == {"encode", "question", "next_token", "log_prob", "slopes"}
    assert manifest.difference < exporter.TOLERANCE


@pytest.mark.parametrize("family", FAMILIES)
def test_graphs_are_standard_onnx_and_store_each_weight_once(family, onnx_export):
    entries_by_weight = {}
    for path in onnx_export(family).glob("*.onnx"):
        onnx.checker.check_model(path)
        graph = onnx.load(path, load_external_data=False).graph
        assert {node.domain for node in graph.node} == {""}
        for weight in graph.initializer:
            if entry := {field.key: field.value for field in weight.external_data}:
                assert entries_by_weight.setdefault(weight.name, entry) == entry
    assert {entry["location"] for entry in entries_by_weight.values()} == {WEIGHTS_FILENAME}


@pytest.mark.parametrize("family", FAMILIES)
def test_export_contains_no_local_paths(family, onnx_export, tmp_path_factory):
    local_paths = tmp_path_factory.getbasetemp(), sys.prefix, Path(exporter.__file__).parents[2]
    for file_path, content in read_tree(onnx_export(family)).items():
        assert [path for path in local_paths if f"{path}/".encode() in content] == [], file_path


def test_cli_replaces_an_existing_export(stub_conversion, existing_export, tiny_model, cli):
    result = cli("export", "--model", tiny_model("distilbert"), "--out", existing_export, "--json")
    output = json.loads(result.out)
    assert (result.status, output["format"], output["graphs"]) == (0, FORMAT, ["ends", "slopes"])
    manifest = Manifest.read(existing_export)
    manifest.check_files(existing_export)
    assert manifest.source == Path(tiny_model("distilbert")).name
    assert list(existing_export.parent.iterdir()) == [existing_export]


def test_mismatch_with_torch_fails_and_preserves_the_existing_export(
    stub_conversion, existing_export, tiny_model, cli
):
    original_tree = read_tree(existing_export.parent)
    result = cli("export", "--model", tiny_model("distilbert", seed=1), "--out", existing_export)
    assert result.status == 1
    assert "differs from torch" in result.err.splitlines()[-1]
    assert read_tree(existing_export.parent) == original_tree


def test_interrupted_export_leaves_no_files(stub_conversion, tiny_model, tmp_path):
    def interrupt_at_gradient_graph(progress_message):
        if "slopes" in progress_message:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        export_model(tiny_model("distilbert"), tmp_path / "out", interrupt_at_gradient_graph)
    assert not read_tree(tmp_path)


def test_unrelated_files_are_never_overwritten(existing_export, tiny_model, tmp_path):
    (existing_export / "notes.txt").write_text("user data")
    original_tree = read_tree(tmp_path)
    expected_messages = {
        tmp_path: "exists and is not an export",
        existing_export / "notes.txt": "exists and is not an export",
        existing_export: "also holds notes.txt",
    }
    for output_path, expected_message in expected_messages.items():
        with pytest.raises(InvalidInput, match=expected_message):
            export_model(tiny_model("distilbert"), output_path)
    assert read_tree(tmp_path) == original_tree


@pytest.mark.parametrize(
    ("family", "expected_message"),
    [
        ("llama", "this kind of model cannot be exported"),
        ("longformer", "has no ONNX form that holds at every length.*--backend torch"),
    ],
)
def test_unsupported_model_gives_a_one_line_error(family, expected_message, tiny_model, tmp_path):
    with pytest.raises(InvalidInput, match=expected_message) as error_info:
        export_model(tiny_model(family), tmp_path / "out")
    assert "\n" not in str(error_info.value)
    assert not read_tree(tmp_path)


def test_dmn_is_rejected_before_tracing(cli, tmp_path):
    result = cli("export", "--model", "dmn", "--out", tmp_path / "out")
    progress_line, error_line = result.err.splitlines()
    assert (result.status, progress_line) == (2, "Loading dmn")
    assert "cannot be exported; run it with --backend torch" in error_line
    assert not read_tree(tmp_path)


def test_export_is_rejected_as_a_source(onnx_export, tmp_path):
    with pytest.raises(InvalidInput, match="is an export already"):
        export_model(str(onnx_export("distilbert")), tmp_path / "out")
