"""Executes CLEVR programs on CLEVR scene records, independently of the generator's code."""


class NonUniqueReference(Exception):
    """The input of a `unique` node has no object, or more than one."""


def execute_program(program, scene, ablated_index=None):
    """Return each node's value. The node at `ablated_index` returns all objects instead."""
    objects = scene["objects"]
    all_objects = set(range(len(objects)))
    values = []
    for node_index, node in enumerate(program):
        operation, _, attribute = node["function"].partition("_")
        inputs = [values[index] for index in node["inputs"]]
        if operation == "scene" or node_index == ablated_index:
            value = all_objects
        elif operation == "filter":
            value = {i for i in inputs[0] if objects[i][attribute] == node["value_inputs"][0]}
        elif operation == "unique":
            if len(inputs[0]) != 1:
                raise NonUniqueReference
            [value] = inputs[0]
        elif operation == "relate":
            value = set(scene["relationships"][node["value_inputs"][0]][inputs[0]])
        elif operation == "same":
            anchor_value = objects[inputs[0]][attribute]
            value = {i for i in all_objects if objects[i][attribute] == anchor_value} - {inputs[0]}
        elif operation == "query":
            value = objects[inputs[0]][attribute]
        else:
            value = {
                "union": lambda a, b: a | b,
                "intersect": lambda a, b: a & b,
                "count": len,
                "exist": bool,
                "equal": lambda a, b: a == b,
                "less": lambda a, b: a < b,
                "greater": lambda a, b: a > b,
            }[operation](*inputs)
        values.append(value)
    return values


def compute_answer(program, scene):
    value = execute_program(program, scene)[-1]
    return ("yes" if value else "no") if isinstance(value, bool) else str(value)
