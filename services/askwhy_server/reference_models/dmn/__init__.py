"""The Dynamic Modular Network: a layout policy assembles neural modules that run on the image."""
