"""Measures how well label-free signals find the answers that their documents do not support."""
