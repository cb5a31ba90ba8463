"""Renders an explanation as HTML, for pages and notebooks, with the standard library alone."""
