"""A package, so that package-scoped fixtures stop their servers after its last test."""
