"""Writes traces as ONNX files that share one external weights file."""

import mmap
from pathlib import Path

import onnx_ir as ir
import torch
from torch import Tensor

from askwhy_server.inference.backends.onnx_format import WEIGHTS_FILENAME, get_graph_filename
from askwhy_server.loading.onnx_export.operators import OPSET, TRANSLATIONS
from askwhy_server.loading.onnx_export.tracing import Trace


class GraphWriter:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._stored: dict[str, ir.ExternalTensor] = {}

    def write(self, name: str, trace: Trace) -> None:
        shapes = [
            dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in trace.dynamic_axes.values()
        ]
        program = torch.onnx.export(
            trace.module,
            (*trace.inputs.values(), *trace.weights.values()),
            input_names=[*trace.inputs, *trace.weights],
            dynamic_shapes=(*shapes, *[None] * len(trace.weights)),
            opset_version=OPSET,
            custom_translation_table=TRANSLATIONS,
            verbose=False,
        )
        assert program is not None
        graph = program.model.graph
        for value in list(graph.inputs):
            if value.name in trace.weights:
                graph.inputs.remove(value)
                value.const_value = self._store_weight(value.name, trace.weights[value.name])
                graph.register_initializer(value)
        for node in graph.all_nodes():
            node.metadata_props.clear()  # Stack traces, with the paths of this machine.
        ir.save(program.model, self.directory / get_graph_filename(name))

    def _store_weight(self, name: str, weight: Tensor) -> ir.TensorProtocol:
        tensor = ir.Tensor(weight.contiguous().numpy(), name=name)
        if not weight.is_floating_point():
            return tensor  # Shape inference may read it, and does not look into other files.
        if name not in self._stored:
            with (self.directory / WEIGHTS_FILENAME).open("ab") as file:
                file.write(bytes(-file.tell() % mmap.PAGESIZE))  # So that it can be mapped.
                self._stored[name] = ir.ExternalTensor(
                    WEIGHTS_FILENAME,
                    file.tell(),
                    tensor.nbytes,
                    tensor.dtype,
                    shape=tensor.shape,
                    name=name,
                )
                file.write(tensor.numpy().data)
        return self._stored[name]
