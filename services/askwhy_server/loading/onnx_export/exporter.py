"""Writes an export to a staging directory, validates it against torch, and then renames it."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from askwhy.errors import InvalidInput
from askwhy_server.inference.backends.torch_backend import TorchBackend
from askwhy_server.inference.config import ModelSettings
from askwhy_server.inference.network import get_export_name
from askwhy_server.loading.backend_validation import compute_relative_error, record_probe_calls
from askwhy_server.loading.errors import get_first_line, require_onnx_extra, translate_file_errors
from askwhy_server.loading.loader import load_adapter
from askwhy_server.loading.onnx_export.manifest import MANIFEST_FILENAME, Manifest, is_export
from askwhy_server.storage.digests import compute_file_digest

TOLERANCE = 1e-3


class ExportMismatchError(InvalidInput):
    """The graphs were written, and do not compute what torch does."""


def export_model(
    source: str, output_path: Path, report_progress: Callable[[str], None] = lambda _: None
) -> Manifest:
    """Export the model `source` to `output_path`. `report_progress` gets a line for each step."""
    with require_onnx_extra():
        import onnxscript  # noqa: F401  torch's exporter needs it, and would say so much later.

        from askwhy_server.inference.backends.onnx_backend import OnnxBackend
        from askwhy_server.loading.onnx_export.graphs import GraphWriter
        from askwhy_server.loading.onnx_export.tracing import trace_graph

    if is_export(source):
        raise InvalidInput(f"{source} is an export already; give the model that it was made from")
    output_path = output_path.resolve()
    _check_replaceable(output_path)
    report_progress(f"Loading {source}")
    adapter = load_adapter(source, ModelSettings(source))
    with _stage_directory(output_path) as directory:
        adapter.save(directory)
        with translate_file_errors(source):
            backend = TorchBackend(adapter.load_network())
        calls = record_probe_calls(source, adapter, backend)
        graphs, writer = (
            list(dict.fromkeys(get_export_name(call.graph) for call in calls)),
            GraphWriter(directory),
        )
        differences = []
        for graph in graphs:
            report_progress(f"Writing and checking the graph {graph}")
            graph_calls = [call for call in calls if get_export_name(call.graph) == graph]
            with _translate_export_errors(source, graph):
                writer.write(graph, trace_graph(backend.network, graph_calls))
                onnx_backend = OnnxBackend(directory, [graph], "")
                differences.append(compute_relative_error(onnx_backend, graph_calls))
            if differences[-1] > TOLERANCE:
                raise ExportMismatchError(
                    f"{source} cannot be exported: in ONNX its graph {graph} differs from torch "
                    f"by {differences[-1]:.2%}, over {TOLERANCE:.1%}; run it with --backend torch"
                )
        manifest = Manifest(
            source=Path(source).resolve().name if Path(source).is_dir() else source,
            graphs=graphs,
            files={name: compute_file_digest(directory / name) for name in _list_files(directory)},
            difference=max(differences),
            written_with={name: version(name) for name in ("askwhy", "torch", "transformers")},
        )
        manifest.write(directory)
    return manifest


def _list_files(directory: Path) -> list[str]:
    paths = (path for path in directory.rglob("*") if not path.is_dir() or path.is_symlink())
    return sorted(path.relative_to(directory).as_posix() for path in paths)


def _check_replaceable(output_path: Path) -> None:
    """Only nothing, an empty directory or an earlier export may be replaced."""
    if not output_path.exists():
        return
    if not output_path.is_dir() or (any(output_path.iterdir()) and not is_export(output_path)):
        raise InvalidInput(f"{output_path} exists and is not an export; give a new directory")
    if output_path.is_mount() or Path.cwd().is_relative_to(output_path):
        raise InvalidInput(
            f"{output_path} is in use as a mount or working directory; name a directory inside it"
        )
    if is_export(output_path) and (
        extra := set(_list_files(output_path))
        - {MANIFEST_FILENAME, *Manifest.read(output_path).files}
    ):
        raise InvalidInput(
            f"{output_path} also holds {min(extra)}, which would be lost; give a new directory"
        )


@contextmanager
def _stage_directory(output_path: Path) -> Iterator[Path]:
    """An empty directory that becomes `output_path` if the block succeeds."""
    output_path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=f".{output_path.name}.", dir=output_path.parent) as temporary:
        new, old = Path(temporary, "new"), Path(temporary, "old")
        new.mkdir()
        yield new
        _check_replaceable(output_path)  # The export can take minutes.
        try:
            if output_path.exists():
                output_path.rename(old)
            new.rename(output_path)
        finally:
            if old.exists() and not output_path.exists():
                old.rename(output_path)


@contextmanager
def _translate_export_errors(source: str, graph: str) -> Iterator[None]:
    """Silence the exporter's logs and warnings, and shorten its failure to one line."""
    disabled_level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (OSError, MemoryError):
        raise
    except Exception as error:
        cause = get_first_line(error.__cause__ or error)
        raise InvalidInput(
            f"{source} cannot be exported: its graph {graph} has no ONNX form that holds at every "
            f"length ({cause}); run it with --backend torch"
        ) from error
    finally:
        logging.disable(disabled_level)
