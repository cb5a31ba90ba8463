"""The file and input names of an ONNX export. Stored exports depend on them."""

from torch import Tensor

from askwhy_server.inference.batch import get_named_tensors

WEIGHTS_FILENAME = "weights.data"
# The fields whose graph inputs have another name.
_INPUT_NAMES = {
    "alphas": "gates",
    "type_ids": "types",
    "span_mask": "allowed",
    "decoder_ids": "written",
    "target_mask": "counted",
    "grid_features": "places",
    "cell_positions": "cell_places",
    "name_positions": "name_places",
    "name_alpha_indices": "name_gates",
}


def get_graph_filename(graph_name: str) -> str:
    return f"{graph_name}.onnx"


def get_input_name(field_name: str) -> str:
    return _INPUT_NAMES.get(field_name, field_name)


def flatten_inputs(inputs: object) -> dict[str, Tensor]:
    """A graph's tensors by their ONNX input names."""
    return {get_input_name(name): tensor for name, tensor in get_named_tensors(inputs).items()}
