"""`make reproduce`: compares both papers' results with askwhy's (docs/reproduction/results.md)."""
