"""Renders results for the terminal and as HTML pages. It computes none of them."""
