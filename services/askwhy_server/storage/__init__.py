"""Atomic file writes, file digests and checkpoint directories."""
