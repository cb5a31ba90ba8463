"""Saves a tiny, randomly initialized ResNet, as a substitute for a hub model."""

import torch
from transformers import ResNetConfig, ResNetForImageClassification


def save_resnet(directory, seed=0, layer_type="basic"):
    torch.manual_seed(seed)
    config = ResNetConfig(
        embedding_size=16, hidden_sizes=[32, 128], depths=[1, 1], layer_type=layer_type
    )
    model = ResNetForImageClassification(config)
    with torch.no_grad():
        for _ in range(20):  # Gives the batch norms non-trivial running statistics.
            model(torch.randn(4, 3, 32, 32) + torch.randn(4, 3, 1, 1))
    model.save_pretrained(directory)
    return str(directory)
