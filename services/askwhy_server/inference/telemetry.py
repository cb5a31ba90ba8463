"""Turns off the network requests that libraries make without being asked."""

import os
import sys


def disable_telemetry() -> None:
    """Call this before importing onnxruntime or transformers, which read these variables once."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    # Otherwise transformers posts the name of a model that has only .bin weights to a conversion
    # service, and loads the result from an unmerged pull request.
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"
    if onnxruntime := sys.modules.get("onnxruntime"):  # The host program imported it first.
        onnxruntime.disable_telemetry_events()
