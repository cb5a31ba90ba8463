"""A seeded generator of scenes and questions in the style and directory layout of CLEVR.

Johnson et al. (2017), "CLEVR: A Diagnostic Dataset for Compositional Language and Elementary
Visual Reasoning".
"""
