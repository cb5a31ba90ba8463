"""What a question is about. Each kind of context is one class, listed in `kinds.py`."""
