"""Compiles a logical form to a program of CLEVR functions."""

from askwhy_server.datasets.clevr import ProgramNode
from askwhy_server.reference_models.dmn.scenes.descriptions import Description
from askwhy_server.reference_models.dmn.scenes.scene_graph import ATTRIBUTES
from askwhy_server.reference_models.dmn.scenes.templates import COMPARISONS, LogicalForm

_FILTERS = {value: f"filter_{name}" for name, values in ATTRIBUTES.items() for value in values}


def compile_program(form: LogicalForm) -> list[ProgramNode]:
    """Return the nodes of the program for `form`, in topological order."""
    nodes: list[ProgramNode] = []

    # Each of these functions appends nodes, and returns the index of the last one.
    def add_node(function: str, *inputs: int, values: tuple[str, ...] = ()) -> int:
        nodes.append(ProgramNode(function, inputs, values))
        return len(nodes) - 1

    def add_filters(index: int, values: tuple[str, ...]) -> int:
        for value in values:
            index = add_node(_FILTERS[value], index, values=(value,))
        return index

    def add_set(description: Description) -> int:
        inputs = []
        for name, anchor, _ in description.relations:
            function, values = (f"same_{name}", ()) if name in ATTRIBUTES else ("relate", (name,))
            inputs.append(add_node(function, add_node("unique", add_set(anchor)), values=values))
        if len(inputs) != 1:
            inputs = [add_node("intersect" if inputs else "scene", *inputs)]
        return add_filters(inputs[0], description.values)

    operation, attribute, operands = form.template.operation, form.template.attribute, form.operands
    if operation == "union":
        union = add_node("union", add_set(operands[0]), add_set(operands[1]))
        add_node("count", add_filters(union, operands[2].values))
    elif operation in COMPARISONS:
        add_node(operation, *[add_node("count", add_set(operand)) for operand in operands])
    elif attribute:
        # `objects` is lazy, so that each query node directly follows its operand's nodes.
        objects = (add_node("unique", add_set(operand)) for operand in operands)
        queries = [add_node(f"query_{attribute}", index) for index in objects]
        if operation == "equal":
            add_node(f"equal_{attribute}", *queries)
    else:
        add_node(operation, add_set(operands[0]))
    return nodes
