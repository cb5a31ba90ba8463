"""Samples referring expressions for a scene, such as "the cube left of the red ball".

A set of objects is a bit mask over their indices in the scene. A subset of the attributes is a
bit mask over ATTRIBUTES.
"""

import random
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from askwhy_server.reference_models.dmn.scenes import scene_graph
from askwhy_server.reference_models.dmn.scenes.scene_graph import ATTRIBUTES, RELATIONS, Scene

ATTRIBUTE_BITS = {name: 1 << index for index, name in enumerate(ATTRIBUTES)}
_VALUES = tuple(ATTRIBUTES.values())
_SUBSETS = range(1 << len(ATTRIBUTES))
# Lookup tables by subset: its attributes' indices, and the subsets that are disjoint from it.
_INDICES = [tuple(i for i in range(len(ATTRIBUTES)) if subset >> i & 1) for subset in _SUBSETS]
_DISJOINT_SUBSETS = [[other for other in _SUBSETS if not other & subset] for subset in _SUBSETS]
# Many attributes nearly always match 0 or 1 objects, so small subsets get a higher weight.
_WEIGHTED_SUBSETS = [
    [subset for subset in subsets for _ in range((5, 4, 2, 1, 2)[subset.bit_count()])]
    for subsets in _DISJOINT_SUBSETS
]


class Relation(NamedTuple):
    """A constraint that relates the described objects to one anchor object."""

    name: str
    """One of RELATIONS, or the attribute that the objects share with the anchor."""
    anchor: "Description"
    objects: int
    """The objects that satisfy the constraint."""


type Relations = tuple[Relation, ...]


class Description(NamedTuple):
    values: tuple[str, ...]
    """Attribute values, in the order of ATTRIBUTES."""
    relations: Relations
    objects: int
    """The objects that match both `values` and `relations`."""
    value_matches: int
    """The objects that match `values` alone."""

    @property
    def object_index(self) -> int:
        """The index of the object in the scene, if exactly one matches."""
        return self.objects.bit_length() - 1


class SampleRejected(Exception):
    """The random sample violates a constraint. The caller may sample again."""


def choose_option[T](rng: random.Random, options: Sequence[T]) -> T:
    """Return a uniform sample. `rng.choice` would change the questions that a seed generates."""
    if not options:
        raise SampleRejected
    return options[int(rng.random() * len(options))]


class DescriptionSampler:
    """Samples descriptions in which each relation excludes an object that otherwise matches."""

    def __init__(self, scene: Scene, rng: random.Random) -> None:
        self.scene, self.rng = scene, rng
        self._all_objects = (1 << len(scene)) - 1
        self._objects_by_value = dict.fromkeys(chain(*_VALUES), 0)
        for index, scene_object in enumerate(scene):
            for value in scene_object.attributes:
                self._objects_by_value[value] |= 1 << index
        # _matches[index][subset]: the objects that equal object `index` in those attributes.
        self._matches: list[list[int]] = []
        for scene_object in scene:
            matches = [self._all_objects]
            for value in scene_object.attributes:
                matches += [objects & self._objects_by_value[value] for objects in matches]
            self._matches.append(matches)
        self._related = {
            relation: [sum(1 << index for index in indices) for indices in index_lists]
            for relation, index_lists in scene_graph.compute_relationships(scene).items()
        } | {
            name: [matches[bit] & ~(1 << index) for index, matches in enumerate(self._matches)]
            for name, bit in ATTRIBUTE_BITS.items()
        }
        self._candidate_cache: dict[tuple[int, ...], list[tuple[int, int]]] = {}

    def sample_chain(self, hop_count: int) -> Relations:
        """Return the outermost of `hop_count` nested spatial relations, or () for 0 hops."""
        if not hop_count:
            return ()
        anchor = self.sample_unique(self.sample_chain(hop_count - 1))
        name = choose_option(self.rng, RELATIONS)
        # Resample an empty relation once: it ends the chain and makes the answer predictable.
        if not self._related[name][anchor.object_index]:
            name = choose_option(self.rng, RELATIONS)
        return (Relation(name, anchor, self._related[name][anchor.object_index]),)

    def sample_shared_attribute(self, attribute: str) -> Relations:
        """Return the relation "same `attribute` as" a random anchor."""
        anchor = self.sample_unique((), ATTRIBUTE_BITS[attribute])
        return (Relation(attribute, anchor, self._related[attribute][anchor.object_index]),)

    def sample_unique(self, relations: Relations, excluded: int = 0) -> Description:
        """Return a description of exactly one object, without the `excluded` attribute subset."""
        allowed, distractor_sets = self._partition_objects(relations)
        key = (excluded, allowed, *distractor_sets)
        if key not in self._candidate_cache:
            self._candidate_cache[key] = [
                (index, subset)
                for index, matches in enumerate(self._matches)
                if allowed >> index & 1
                for subset in _DISJOINT_SUBSETS[excluded]
                if matches[subset] & allowed == 1 << index
                and all(matches[subset] & distractors for distractors in distractor_sets)
            ]
        index, subset = choose_option(self.rng, self._candidate_cache[key])
        values = tuple([self.scene[index].attributes[i] for i in _INDICES[subset]])
        return Description(values, relations, 1 << index, self._matches[index][subset])

    def sample_set(self, relations: Relations, excluded: int = 0) -> Description:
        """Return a description of zero or more objects, without the `excluded` attribute subset."""
        allowed, distractor_sets = self._partition_objects(relations)
        for _ in range(4):
            indices = _INDICES[choose_option(self.rng, _WEIGHTED_SUBSETS[excluded])]
            prototype = choose_option(self.rng, self.scene)
            values = [prototype.attributes[index] for index in indices]
            if indices and not relations and self.rng.random() < 0.5:  # May match no object.
                position = choose_option(self.rng, range(len(indices)))
                values[position] = choose_option(self.rng, _VALUES[indices[position]])
            matches = self.describe_values(values).objects
            if all(matches & distractors for distractors in distractor_sets):
                return Description(tuple(values), relations, matches & allowed, matches)
        raise SampleRejected

    def describe_values(self, values: Sequence[str]) -> Description:
        """Return the description of the objects that have all attribute `values`."""
        objects = self._all_objects
        for value in values:
            objects &= self._objects_by_value[value]
        return Description(tuple(values), (), objects, objects)

    def _partition_objects(self, relations: Relations) -> tuple[int, tuple[int, ...]]:
        """Return the objects that satisfy all `relations`, and those that violate only each one."""
        if not relations:
            return self._all_objects, ()
        if len(relations) == 1:
            return relations[0].objects, (self._all_objects & ~relations[0].objects,)
        first, second = relations[0].objects, relations[1].objects
        return first & second, (second & ~first, first & ~second)
