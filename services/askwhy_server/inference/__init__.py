"""Runs networks: preprocess, schedule, execute, postprocess. It does no integration."""
