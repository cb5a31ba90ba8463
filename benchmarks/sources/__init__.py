"""Benchmarks of source attribution (docs/sources.md)."""
