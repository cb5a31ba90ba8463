"""Integrated Gradients over a `ModelClient`: quadrature, word scores, caching and model checks."""
