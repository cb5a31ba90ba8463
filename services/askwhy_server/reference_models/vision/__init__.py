"""Shared by the visual networks: image questions, a ResNet backbone and a feature cache."""
