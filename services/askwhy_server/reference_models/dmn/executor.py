"""Executes a batch of layouts, with one call for all instances of a module at one tree height."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor, nn

from askwhy_server.reference_models.dmn.config import ModelConfig
from askwhy_server.reference_models.dmn.image_encoder import ImageEncoding
from askwhy_server.reference_models.dmn.layouts import SIGNATURES, Layout, build_tree
from askwhy_server.reference_models.dmn.modules import ModuleInputs, create_modules


class ExecutorOutput(NamedTuple):
    logits: Tensor
    """[row, answer]"""
    maps: Tensor
    """[instance, cell]: the output of every non-terminal module."""
    map_indices: list[list[int]]
    """[row, step]: the index of each step's output in `maps`, or 0 if it has none."""


class Executor(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.pool = create_modules(config)  # `pool` is a released weight key.

    def forward(
        self, layouts: Sequence[Layout], texts: Tensor, images: ImageEncoding, image_indices: Tensor
    ) -> ExecutorOutput:
        """Execute `layouts` with `texts` [row, step, word_width] on `image_indices` [row]."""
        trees = [build_tree(layout) for layout in layouts]
        groups: dict[tuple[float, str], list[tuple[int, int]]] = defaultdict(list)
        for row, tree in enumerate(trees):
            for step, node in enumerate(tree):
                # No module depends on a terminal module, so all of those run last.
                level = math.inf if SIGNATURES[node.name].is_terminal else node.height
                groups[level, node.name].append((row, step))
        group_keys = sorted(groups)
        instances = [instance for key in group_keys for instance in groups[key]]
        map_indices = [[0] * texts.shape[1] for _ in trees]
        for index, (row, step) in enumerate(instances[: -len(trees)]):
            map_indices[row][step] = index

        # One host-to-device copy and one gather serve all groups, which each take a slice.
        index_table = [
            [row, step, *(map_indices[row][child] for child in trees[row][step].inputs), 0, 0][:4]
            for row, step in instances
        ]
        rows, steps, *input_indices = torch.tensor(index_table, device=texts.device).unbind(1)
        instance_texts = texts.flatten(0, 1).index_select(0, rows * texts.shape[1] + steps)
        columns = (image_indices[rows], instance_texts, *input_indices)
        group_sizes = [len(groups[key]) for key in group_keys]
        slices = zip(group_keys, *(column.split(group_sizes) for column in columns), strict=True)

        maps = images.mass[:0]
        for level, level_slices in groupby(slices, lambda group: group[0][0]):
            outputs = []
            for (_, name), group_images, group_texts, *sources in level_slices:
                input_maps = [maps.index_select(0, i) for i in sources[: SIGNATURES[name].arity]]
                inputs = ModuleInputs(images, group_images, group_texts, input_maps)
                outputs.append(self.get_module(name)(inputs))
            if level < math.inf:
                maps = torch.cat([maps, *outputs])
        return ExecutorOutput(torch.cat(outputs)[rows[-len(trees) :].argsort()], maps, map_indices)

    def get_module(self, name: str) -> nn.Module:
        return self.pool["find" if name == "filter" else name]
