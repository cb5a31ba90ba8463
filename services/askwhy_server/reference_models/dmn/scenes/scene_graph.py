"""Samples scenes: objects with attributes, positions and spatial relationships."""

import random
from itertools import combinations, starmap
from typing import NamedTuple

# In the order of adjectives in a question and of filters in a program.
ATTRIBUTES = {
    "size": ("large", "small"),
    "color": ("gray", "red", "blue", "green", "brown", "purple", "cyan", "yellow"),
    "material": ("rubber", "metal"),
    "shape": ("cube", "sphere", "cylinder"),
}
RELATIONS = ("left", "right", "behind", "front")
SPLITS = ("train", "val")
MIN_OBJECTS, MAX_OBJECTS = 3, 10

# In pixels. An object's bounding square extends by its radius from its center pixel.
WIDTH, HEIGHT = 144, 96
RADII = {"large": 10, "small": 6}
CELL_SIZE = 12


class SceneObject(NamedTuple):
    attributes: tuple[str, ...]
    """The size, color, material and shape."""
    x: int
    y: int
    """Increases downward, which is toward the front of the scene."""


Scene = tuple[SceneObject, ...]


def generate_scene(seed: int, split: str, index: int) -> Scene:
    """Return scene `index` of `split`: 3 to 10 disjoint objects, separated along both axes."""
    rng = random.Random(f"scene {seed} {split} {index}")
    object_count = rng.randint(MIN_OBJECTS, MAX_OBJECTS)
    attributes = [tuple(map(rng.choice, ATTRIBUTES.values())) for _ in range(object_count)]
    while True:
        xs, ys = (_sample_coordinates(rng, object_count, length) for length in (WIDTH, HEIGHT))
        # The parity of the coordinate sum identifies the split, so splits are always disjoint.
        if (sum(xs) + sum(ys)) % len(SPLITS) != SPLITS.index(split):
            xs[xs.index(max(xs))] += 1
        scene = tuple(map(SceneObject, attributes, xs, ys))
        has_collision = any(starmap(_are_touching, combinations(scene, 2)))
        if max(xs) + RADII["large"] < WIDTH and not has_collision:
            return scene


def compute_relationships(scene: Scene) -> dict[str, list[list[int]]]:
    """Return, for each relation and anchor object, the indices of the objects on that side."""
    objects = list(enumerate(scene))
    return {
        "left": [[i for i, other in objects if other.x < anchor.x] for anchor in scene],
        "right": [[i for i, other in objects if other.x > anchor.x] for anchor in scene],
        "behind": [[i for i, other in objects if other.y < anchor.y] for anchor in scene],
        "front": [[i for i, other in objects if other.y > anchor.y] for anchor in scene],
    }


def _sample_coordinates(rng: random.Random, count: int, axis_length: int) -> list[int]:
    """Return `count` shuffled centers, at least CELL_SIZE apart if `axis_length` allows it."""
    margin = RADII["large"]
    span = axis_length - 1 - 2 * margin
    gap = min(CELL_SIZE, span // (count - 1))
    offsets = sorted(rng.choices(range(span - gap * (count - 1) + 1), k=count))
    centers = [margin + gap * rank + offset for rank, offset in enumerate(offsets)]
    rng.shuffle(centers)
    return centers


def _are_touching(first: SceneObject, second: SceneObject) -> bool:
    distance = max(abs(first.x - second.x), abs(first.y - second.y))
    return distance <= RADII[first.attributes[0]] + RADII[second.attributes[0]] + 1
