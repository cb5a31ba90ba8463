"""Backends run any network: on torch or ONNX Runtime, on a CPU or a GPU."""
