"""The question templates, with as many in each family as CLEVR has, and their instantiation."""

import operator
from collections.abc import Hashable
from itertools import permutations, product
from typing import NamedTuple

from askwhy_server.reference_models.dmn.scenes.descriptions import (
    ATTRIBUTE_BITS,
    Description,
    DescriptionSampler,
    SampleRejected,
    choose_option,
)
from askwhy_server.reference_models.dmn.scenes.scene_graph import ATTRIBUTES

COMPARISONS = {"equal_integer": operator.eq, "less_than": operator.lt, "greater_than": operator.gt}
_BOOLEAN_ANSWERS = {False: "no", True: "yes"}


class Template(NamedTuple):
    operation: str
    """count, exist, query, equal (of an attribute of two objects), union or one of COMPARISONS."""
    hops: tuple[int, ...] = (0,)
    """The number of relations in each chain. count and query intersect two chains."""
    attribute: str = ""
    """The attribute that is queried or compared, or that filters a union."""
    shared_attribute: str = ""
    """The attribute that the described objects share with an anchor object."""
    is_unfiltered: bool = False
    """True if `shared_attribute` is the only constraint on the described objects."""


class LogicalForm(NamedTuple):
    """A template that is instantiated for one scene."""

    template: Template
    operands: tuple[Description, ...]
    """One description; two to compare; or the two sets of a union, and then its filter."""
    answer: str
    stratum: Hashable = None
    """The features of the text that predict the answer. Answers are balanced in each stratum."""


_QUERIES = [Template("query", attribute=name) for name in ATTRIBUTES]
_SET_TEMPLATES = [Template("count"), Template("exist")]
TEMPLATES = (
    *(base._replace(hops=(count,)) for count in range(4) for base in _SET_TEMPLATES + _QUERIES),
    *(
        base._replace(shared_attribute=name, is_unfiltered=is_unfiltered)
        for name, is_unfiltered, base in product(ATTRIBUTES, (True, False), _SET_TEMPLATES)
    ),
    *(Template("query", (0,), queried, shared) for shared, queried in permutations(ATTRIBUTES, 2)),
    *(Template("equal", hops, name) for name in ATTRIBUTES for hops in product((0, 1), repeat=2)),
    *(Template(name, hops) for name in COMPARISONS for hops in ((0, 0), (1, 0), (1, 1))),
    *(base._replace(hops=(1, 1)) for base in [Template("count"), *_QUERIES]),
    *(Template("union", hops) for hops in product((0, 1), repeat=2)),
    *(Template("union", (0, 0), name) for name in ATTRIBUTES),
)


def instantiate_template(template: Template, sampler: DescriptionSampler) -> LogicalForm:
    """Sample the operands of `template` and compute the answer. May raise SampleRejected."""
    operation, hops, attribute, shared_attribute, is_unfiltered = template
    if operation == "equal":
        return _sample_attribute_comparison(template, sampler)
    if operation == "union":
        return _sample_union(template, sampler)
    if operation in COMPARISONS:
        return _sample_count_comparison(template, sampler)
    if shared_attribute:
        relations = sampler.sample_shared_attribute(shared_attribute)
    else:
        relations = sum(map(sampler.sample_chain, hops), ())
    excluded = ATTRIBUTE_BITS.get(attribute, 0) | ATTRIBUTE_BITS.get(shared_attribute, 0)
    if operation == "query":
        operand = sampler.sample_unique(relations, excluded)
        return LogicalForm(template, (operand,), _get_value(sampler, operand, attribute))
    if is_unfiltered:
        objects = relations[0].objects
        operand = sampler.describe_values(())._replace(relations=relations, objects=objects)
    else:
        operand = sampler.sample_set(relations, excluded)
        if shared_attribute and not operand.values:
            raise SampleRejected
    if operation == "count":
        return LogicalForm(template, (operand,), str(operand.objects.bit_count()))
    answer = _BOOLEAN_ANSWERS[bool(operand.objects)]
    return LogicalForm(template, (operand,), answer, _estimate_bits(operand))


def _sample_attribute_comparison(template: Template, sampler: DescriptionSampler) -> LogicalForm:
    name, chains = template.attribute, map(sampler.sample_chain, template.hops)
    first, second = [sampler.sample_unique(chain, ATTRIBUTE_BITS[name]) for chain in chains]
    if first.objects == second.objects:
        raise SampleRejected
    is_equal = _get_value(sampler, first, name) == _get_value(sampler, second, name)
    return LogicalForm(template, (first, second), _BOOLEAN_ANSWERS[is_equal])


def _sample_count_comparison(template: Template, sampler: DescriptionSampler) -> LogicalForm:
    first, second = _sample_set_pair(template, sampler)
    result = COMPARISONS[template.operation](first.objects.bit_count(), second.objects.bit_count())
    stratum = (_estimate_bits(first) > 1, _estimate_bits(second) > 1)
    return LogicalForm(template, (first, second), _BOOLEAN_ANSWERS[result], stratum)


def _sample_union(template: Template, sampler: DescriptionSampler) -> LogicalForm:
    sets = _sample_set_pair(template, sampler)
    name, union = template.attribute, sets[0].objects | sets[1].objects
    domain = sampler.describe_values([choose_option(sampler.rng, ATTRIBUTES[name])] if name else [])
    # A relation is redundant if the union contains all the objects that it excludes.
    if any(operand.relations and not operand.value_matches & ~union for operand in sets):
        raise SampleRejected
    return LogicalForm(template, (*sets, domain), str((union & domain.objects).bit_count()))


def _sample_set_pair(template: Template, sampler: DescriptionSampler) -> list[Description]:
    """Sample two sets of which neither subsumes the other, as "cubes" subsumes "red cubes"."""
    excluded = ATTRIBUTE_BITS.get(template.attribute, 0)
    sets = [sampler.sample_set(sampler.sample_chain(count), excluded) for count in template.hops]
    for first, second in permutations(sets):
        if first.relations in ((), second.relations) and set(first.values) <= set(second.values):
            raise SampleRejected
    return sets


def _get_value(sampler: DescriptionSampler, description: Description, attribute: str) -> str:
    return sampler.scene[description.object_index].attributes[list(ATTRIBUTES).index(attribute)]


def _estimate_bits(description: Description) -> int:
    """Estimate the information content of `description.values`: 3 bits for a color, else 1."""
    return sum([3 if value in ATTRIBUTES["color"] else 1 for value in description.values])
