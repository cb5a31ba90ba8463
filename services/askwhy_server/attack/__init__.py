"""Adversarial perturbations of a question or its context, and scoring of their effect."""
