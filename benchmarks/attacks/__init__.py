"""Benchmarks of attack effectiveness and audit cost."""
