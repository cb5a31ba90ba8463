"""Runs the graphs of an export with ONNX Runtime."""

import io
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, cast

import numpy as np
import onnxruntime as ort  # type: ignore[import-untyped]
import torch
from torch.utils.dlpack import from_dlpack

from askwhy.errors import InvalidInput
from askwhy_server.inference.backends.base import BatchLimits
from askwhy_server.inference.backends.devices import CPU, get_batch_limits
from askwhy_server.inference.backends.onnx_format import flatten_inputs, get_graph_filename
from askwhy_server.inference.network import compute_gradients, get_export_name

_CUDA_PROVIDER = "CUDAExecutionProvider"
_FATAL_LOG_LEVEL = 4  # Errors arrive as exceptions, which the log would repeat.


class OnnxBackend:
    is_exported, log_prob_noise = True, 0.0

    def __init__(
        self,
        directory: Path,
        graph_names: Iterable[str],
        weights_digest: str,
        device: torch.device = CPU,
        cpu_limits: BatchLimits | None = None,
    ) -> None:
        self.runtime, self.weights_digest = f"onnx {device.type} float32", weights_digest
        self.batch_limits = get_batch_limits(device, cpu_limits=cpu_limits)
        # Outputs are torch tensors, which a CPU build of torch can only hold on the host.
        self._output_device = device if torch.cuda.is_available() else CPU
        # Prepacking copies the weights, so only the costliest graph does it. The others share the
        # memory-mapped file.
        prepacked_name = get_export_name(compute_gradients)
        self._sessions = {
            name: _create_session(
                directory / get_graph_filename(name), device, name == prepacked_name
            )
            for name in graph_names
        }

    def run[Inputs, Outputs: tuple[Any, ...]](
        self, graph: Callable[[Any, Inputs], Outputs], inputs: Inputs
    ) -> Outputs:
        session, device = self._sessions[get_export_name(graph)], self._output_device
        binding = session.io_binding()
        tensors = {name: tensor.contiguous() for name, tensor in flatten_inputs(inputs).items()}
        for graph_input in session.get_inputs():
            if (tensor := tensors[graph_input.name]).is_cpu:
                binding.bind_cpu_input(graph_input.name, tensor.numpy())
            else:
                binding.bind_ortvalue_input(graph_input.name, ort.OrtValue.from_dlpack(tensor))
        for graph_output in session.get_outputs():
            binding.bind_output(graph_output.name, device.type, device.index or 0)
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        return cast(Outputs, tuple(map(from_dlpack, binding.get_outputs())))


def get_cuda_error(device_index: int) -> str | None:
    """Why ONNX Runtime cannot use that GPU, or None if it can."""
    if _CUDA_PROVIDER not in ort.get_available_providers():
        return "this ONNX Runtime is built for the CPU; install askwhy[onnx-gpu] in its place"
    from onnx import TensorProto, helper

    # torch loads only the CUDA libraries that it needs itself, which leaves out cuRAND.
    with redirect_stdout(io.StringIO()) as preload_output:
        ort.preload_dlls()
    # The provider is listed even without a GPU or its libraries, so run a graph on it.
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Neg", ["x"], ["y"])], "probe", [x], [y])
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 20)])
    try:
        session = _create_session(model.SerializeToString(), torch.device("cuda", device_index))
        session.run(None, {"x": np.ones(1, np.float32)})
    except Exception:
        cause = preload_output.getvalue().partition("\n")[0] or "check the GPU, CUDA 13 and cuDNN 9"
        return f"ONNX Runtime cannot start its CUDA provider ({cause})"
    return None


def _create_session(model: Path | bytes, device: torch.device, prepack: bool = False) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_LOG_LEVEL
    options.intra_op_num_threads = torch.get_num_threads()  # That obeys OMP_NUM_THREADS.
    options.enable_mem_pattern = False  # It keeps a plan for each shape, and shapes rarely repeat.
    options.add_session_config_entry("session.disable_prepacking", "0" if prepack else "1")
    # Each session has its own threads, which would spin while the next session needs the cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    providers: list[Any] = ["CPUExecutionProvider"]
    if device.type == "cuda":
        # TF32 rounds products as float16 does, and nothing would validate the result.
        providers.insert(0, (_CUDA_PROVIDER, {"device_id": str(device.index), "use_tf32": "0"}))
    try:
        session = ort.InferenceSession(model, options, providers, enable_fallback=0)
    except Exception as error:  # ONNX Runtime's errors have no common base class.
        cause = str(error).partition("\n")[0][:300]
        raise InvalidInput(f"ONNX Runtime {ort.__version__} cannot load a graph: {cause}") from None
    if device.type == "cuda" and _CUDA_PROVIDER not in session.get_providers():
        raise InvalidInput("ONNX Runtime fell back to the CPU; repair CUDA, or use --device cpu")
    return session
