"""Turns a model's name into an adapter on a validated backend."""
