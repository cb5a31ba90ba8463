"""Accuracy and training cost of the papers' networks."""
