"""The adapters of Hugging Face models that generate their answer."""
