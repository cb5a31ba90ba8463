"""Expert layouts from CLEVR programs, following Hu et al. (2017), "Learning to Reason"."""

from collections.abc import Sequence

from askwhy.errors import InvalidInput
from askwhy_server.datasets.clevr import ProgramNode

# CLEVR needs at most 8. Without a limit, a program that reuses its nodes can grow exponentially.
_MAX_MODULES = 64
_ATTRIBUTES = ("size", "color", "material", "shape")
# For each CLEVR function: its module, its input types and its output type.
_FUNCTIONS: dict[str, tuple[str, tuple[str, ...], str]] = {
    "scene": ("find", (), "map"),
    "unique": ("", ("map",), "map"),
    "relate": ("relocate", ("map",), "map"),
    "intersect": ("and", ("map", "map"), "map"),
    "union": ("or", ("map", "map"), "map"),
    "exist": ("exist", ("map",), "boolean"),
    "count": ("count", ("map",), "integer"),
    "equal_integer": ("equal_to", ("integer", "integer"), "boolean"),
    "greater_than": ("greater_than", ("integer", "integer"), "boolean"),
    "less_than": ("less_than", ("integer", "integer"), "boolean"),
    **{f"filter_{name}": ("filter", ("map",), "map") for name in _ATTRIBUTES},
    **{f"same_{name}": ("relocate", ("map",), "map") for name in _ATTRIBUTES},
    **{f"query_{name}": ("describe", ("map",), name) for name in _ATTRIBUTES},
    **{f"equal_{name}": ("compare", (name, name), "boolean") for name in _ATTRIBUTES},
}


def expert_layout(program: Sequence[ProgramNode]) -> tuple[str, ...]:
    """Convert a CLEVR `program` to module names in reverse Polish order.

    Consecutive filters, as in "small red cube", become one module. Raises InvalidInput if the
    program has an unknown function, a type error or no answer.
    """
    layouts: list[tuple[str, ...]] = []
    types: list[str] = []
    for index, node in enumerate(program):
        if node.function not in _FUNCTIONS:
            raise InvalidInput(f"the program uses {node.function[:40]!r}, not a CLEVR function")
        module, input_types, output_type = _FUNCTIONS[node.function]
        if tuple(types[i] if 0 <= i < index else "" for i in node.inputs) != input_types:
            raise InvalidInput(f"program node {index}, {node.function}, has invalid inputs")
        layout: tuple[str, ...] = ()
        for child in node.inputs:
            # A comparison module takes the maps themselves, not their count or description.
            layout += layouts[child] if types[child] == "map" else layouts[child][:-1]
        if module and not (module == "filter" and layout[-1] in ("find", "filter")):
            layout += (module,)
        if len(layout) > _MAX_MODULES:
            raise InvalidInput(f"the program needs more than {_MAX_MODULES} modules; shorten it")
        layouts.append(layout)
        types.append(output_type)
    if not types or types[-1] == "map":
        raise InvalidInput("the program returns no answer; end it with a count, test or query")
    return layouts[-1]
