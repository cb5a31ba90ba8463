"""Creates a model's backend: selects the device, and the optimizations that pass validation."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from askwhy.errors import InvalidInput
from askwhy_server.inference.adapters.base import Adapter
from askwhy_server.inference.backends import mixed_precision
from askwhy_server.inference.backends.base import Backend
from askwhy_server.inference.backends.cuda_backend import CudaBackend
from askwhy_server.inference.backends.cuda_graphs import CudaGraphCapturer, GraphCapturer, pad_batch
from askwhy_server.inference.backends.devices import choose_device
from askwhy_server.inference.backends.half_weights_backend import (
    HalfWeightsBackend,
    find_half_dtype,
)
from askwhy_server.inference.backends.onednn import (
    has_bfloat16_instructions,
    is_onednn_faster,
    use_onednn,
)
from askwhy_server.inference.backends.torch_backend import TorchBackend
from askwhy_server.inference.config import ModelSettings
from askwhy_server.inference.network import Padding, compute_gradients
from askwhy_server.loading.backend_validation import (
    GraphCall,
    compute_relative_error,
    record_probe_calls,
)
from askwhy_server.loading.errors import get_first_line, require_onnx_extra, translate_file_errors
from askwhy_server.loading.half_weights import select_half_precision
from askwhy_server.loading.onnx_export.manifest import MANIFEST_FILENAME, Manifest, is_export
from askwhy_server.logs import log

FLOAT32_TOLERANCE = 1e-3
FLOAT16_TOLERANCE = 0.02
# Rounding shifts the path's peak slightly, which shows at one step but not in the integral. So a
# tolerance applies to the mean over calls, and a single call may exceed it by this factor.
_MAX_CALL_FACTOR = 2.5


class _DeviceFailure(Exception):
    """A model does not run on the GPU, although it may on the CPU."""


class BackendSelection(NamedTuple):
    device: torch.device
    fallback_reason: str | None
    """Why `--device auto` leaves this machine's GPU unused, if it does."""
    manifest: Manifest | None = None
    """Set for the ONNX backend."""


def check_backend(source: str, settings: ModelSettings) -> BackendSelection:
    """Validate `settings` for `source`, before any weights are loaded."""
    if settings.backend == "torch":
        if is_export(source):
            raise InvalidInput(f"{source} is an ONNX export; add --backend onnx")
        return BackendSelection(*choose_device(settings))
    if settings.backend != "onnx":
        raise InvalidInput(f"backend {settings.backend!r} is unknown; use torch or onnx")
    with require_onnx_extra():
        from askwhy_server.inference.backends.onnx_backend import get_cuda_error
    if not is_export(source):
        raise InvalidInput(
            f"{source} is not an export (it has no {MANIFEST_FILENAME}); make one with "
            "`askwhy export --model MODEL --out DIR`, and give --model DIR"
        )
    if settings.precision.endswith("16"):
        raise InvalidInput(
            f"exported graphs are float32; for {settings.precision} use --backend torch"
        )
    with translate_file_errors(source):
        manifest = Manifest.read(Path(source))
        manifest.check_files(Path(source))
    return BackendSelection(*choose_device(settings, get_cuda_error), manifest)


def create_backend(
    source: str, adapter: Adapter[Any], settings: ModelSettings, selection: BackendSelection
) -> tuple[Backend, str | None]:
    """Load the network of `adapter` on `selection.device`, in `settings.precision`.

    Returns `(backend, fallback_reason)`. `fallback_reason` is None unless a GPU is left unused.
    """
    (device, fallback_reason, manifest), cpu_limits = selection, adapter.cpu_limits
    if manifest:
        from askwhy_server.inference.backends.onnx_backend import OnnxBackend

        onnx = OnnxBackend(Path(source), manifest.graphs, manifest.digest, device, cpu_limits)
        return onnx, fallback_reason
    if device.type == "cuda":
        try:
            return create_gpu_backend(source, adapter, device, settings.precision), None
        except _DeviceFailure as error:
            fallback_reason = str(error)
            if settings.device != "auto" or settings.precision.endswith("16"):
                message = f"{source} fails on {device} ({fallback_reason}); use --device cpu"
                raise InvalidInput(message) from None
    with translate_file_errors(source):
        network = adapter.load_network()
    backend = TorchBackend(network.cpu(), cpu_limits=cpu_limits)
    if is_onednn_faster():
        bfloat16 = settings.precision == "auto" and has_bfloat16_instructions()
        use_onednn(network, adapter.owns_weights, bfloat16)
    return backend, fallback_reason


def create_gpu_backend(
    source: str, adapter: Adapter[Any], device: torch.device, precision: str
) -> Backend:
    with translate_file_errors(source), _translate_device_errors(torch.OutOfMemoryError):
        network = adapter.load_gpu_network(device, precision)
    if adapter.owns_weights and (dtype := find_half_dtype(network)):
        with _translate_device_errors(RuntimeError):
            backend = HalfWeightsBackend(network, device, dtype)
            select_half_precision(source, adapter, backend, precision)
        return backend
    if precision == "bfloat16":
        raise InvalidInput(f"bfloat16 is for language models; for {source} use --precision auto")
    # The model is too large, is written for the CPU, or cannot read the probes.
    with _translate_device_errors(Exception):
        eager = TorchBackend(network, device)
        calls = record_probe_calls(source, adapter, eager)
    return optimize_backend(source, eager, calls, precision, CudaGraphCapturer(device))


@contextmanager
def _translate_device_errors(error_class: type[Exception]) -> Iterator[None]:
    try:
        yield
    except error_class as error:
        raise _DeviceFailure(get_first_line(error)) from None


def optimize_backend(
    name: str,
    eager: TorchBackend,
    calls: Sequence[GraphCall],
    precision: str,
    capturer: GraphCapturer,
) -> CudaBackend:
    """Enable float16 and CUDA graphs, each only if it reproduces the `calls` of `eager`."""
    use_float16, error_type = False, None
    if precision != "float32":
        try:
            mixed_precision.exempt_span_head(eager.network)
            gradient_calls = [call for call in calls if call.graph is compute_gradients]
            use_float16 = _reproduces_calls(CudaBackend(eager, use_float16=True), gradient_calls)
        except Exception as error:  # The eager backend has just run the same calls.
            error_type = type(error).__name__
        log.info("speed-up", model=name, name="float16", kept=use_float16, error=error_type)
    if precision == "float16" and not use_float16:
        raise InvalidInput(f"{name} overflows, drifts or fails in float16; use --precision float32")
    backend, use_graphs, error_type = CudaBackend(eager, use_float16), False, None
    if padding := eager.network.padding:
        try:
            bucket_calls = _capture_graphs(backend, calls, padding, capturer)
            use_graphs = _reproduces_calls(backend, [*calls, *bucket_calls])
        except Exception as error:
            error_type = type(error).__name__
        log.info("speed-up", model=name, name="graphs", kept=use_graphs, error=error_type)
    return backend if use_graphs else CudaBackend(eager, use_float16)


def _capture_graphs(
    backend: CudaBackend, calls: Sequence[GraphCall], padding: Padding, capturer: GraphCapturer
) -> list[GraphCall]:
    """Returns an eager call for each bucket, on other rows than it was captured with."""
    bucket_calls = []
    for graph in dict.fromkeys(call.graph for call in calls):
        batches = sorted(
            (c.inputs for c in calls if c.graph is graph), key=lambda b: -len(b.alphas)
        )
        backend.capture_graph(
            graph, min(batches, key=lambda b: b.alphas.shape[1]), padding, capturer
        )
        for shape in backend.captured_graphs[graph].shapes:
            batch = pad_batch(
                next(b for b in batches if b.alphas.shape[1] <= shape[1]), padding, shape
            )
            bucket_calls.append(GraphCall(graph, batch, backend.eager.run(graph, batch)))
    return bucket_calls


def _reproduces_calls(backend: CudaBackend, calls: Sequence[GraphCall]) -> bool:
    """Retried rows would match, but a model that overflows on the probes gains nothing."""
    tolerance = FLOAT16_TOLERANCE if backend.use_float16 else FLOAT32_TOLERANCE
    errors = [compute_relative_error(backend, [call]) for call in calls]
    is_accurate = max(sum(errors) / len(errors), max(errors) / _MAX_CALL_FACTOR) <= tolerance
    return is_accurate and not backend.retried_row_count
