"""Restores a user's network when the last server that uses it stops."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

# What the backends add to a linear layer when they replace its class.
_BACKEND_ATTRIBUTES = ("packed", "half_weight", "half_bias")


class _NetworkState:
    """The device, layer classes, training modes and `requires_grad` flags of a network."""

    def __init__(self, network: nn.Module) -> None:
        self._network = network
        self._modules = [(module, type(module), module.training) for module in network.modules()]
        self._parameters = [(p, p.requires_grad) for p in network.parameters()]
        self._device = next((p.device for p in network.parameters()), torch.device("cpu"))

    def restore_network(self) -> None:
        self._network.to(self._device)
        for module, module_class, is_training in self._modules:
            if type(module) is not module_class:
                module.__class__ = module_class
                for name in _BACKEND_ATTRIBUTES:
                    vars(module).pop(name, None)
            module.training = is_training
        for parameter, requires_grad in self._parameters:
            parameter.requires_grad_(requires_grad)


_lock = threading.Lock()
_states: dict[int, _NetworkState] = {}
_reference_counts = Counter[int]()


@contextmanager
def preserve_state(network: nn.Module) -> Iterator[None]:
    """Save the state of `network` on the first entry, and restore it on the last exit."""
    key = id(network)
    with _lock:
        if key not in _states:
            _states[key] = _NetworkState(network)
        _reference_counts[key] += 1
    try:
        yield
    finally:
        with _lock:
            _reference_counts[key] -= 1
            if not _reference_counts[key]:
                del _reference_counts[key]
                _states.pop(key).restore_network()
