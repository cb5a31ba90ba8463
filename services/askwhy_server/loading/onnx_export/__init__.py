"""Exports a network, with its backward pass, as ONNX graphs."""
