"""Expert layouts from CLEVR programs, and the rule-based parsers."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from askwhy.errors import InvalidInput
from askwhy_server.datasets.clevr import ProgramNode, get_question_family
from askwhy_server.reference_models.dmn.experts import expert_layout
from askwhy_server.reference_models.dmn.layouts import build_tree
from askwhy_server.reference_models.dmn.parser import MAX_MODULES, clevr_layout, vqa_layout
from askwhy_server.reference_models.dmn.scenes.questions import QuestionGenerator
from askwhy_server.reference_models.dmn.scenes.scene_graph import generate_scene


def parse_program(text):
    """Parse function names. Inputs are explicit, as in "union:1,3", or the previous node."""
    nodes = []
    for index, token in enumerate(text.split()):
        function, _, indices = token.partition(":")
        inputs = map(int, indices.split(",")) if indices else [index - 1] * (function != "scene")
        nodes.append(ProgramNode(function, tuple(inputs)))
    return nodes


@pytest.mark.parametrize(
    ("source", "family", "layout"),
    [
        ("scene count", "zero_hop", "find count"),
        ("scene filter_size filter_color filter_shape exist", "zero_hop", "find exist"),
        (
            "scene filter_color unique relate filter_size filter_shape unique query_color",
            "one_hop",
            "find relocate filter describe",
        ),
        ("scene filter_color unique same_size count", "same_attribute", "find relocate count"),
        (
            "scene filter_color unique relate scene filter_size unique relate intersect:3,7 count",
            "and",
            "find relocate find relocate and count",
        ),
        (
            "scene scene filter_size union:0,2 filter_color count",
            "or",
            "find find or filter count",
        ),
        (
            "scene filter_size count scene filter_color unique relate count less_than:7,2",
            "compare_integer",
            "find relocate find less_than",
        ),
        (
            "scene filter_size unique scene filter_shape unique "
            "query_color:2 query_color:5 equal_color:6,7",
            "compare_attribute",
            "find find compare",
        ),
    ],
)
def test_program_determines_family_and_expert_layout(source, family, layout):
    assert get_question_family(parse_program(source)) == family
    assert expert_layout(parse_program(source)) == tuple(layout.split())


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "returns no answer"),
        ("scene filter_size", "returns no answer"),
        ("scene rotate", "not a CLEVR function"),
        ("scene count:1", "invalid inputs"),
        ("scene count:-1", "invalid inputs"),
        ("scene count count", "invalid inputs"),
        ("scene count less_than", "invalid inputs"),
        ("scene " + " ".join(f"union:{i},{i}" for i in range(99)), "more than 64 modules"),
    ],
)
def test_expert_layout_rejects_invalid_program(source, message):
    with pytest.raises(InvalidInput, match=message):
        expert_layout(parse_program(source))


def test_clevr_parser_matches_expert_layout_on_generated_questions():
    generator = QuestionGenerator(3, "val")
    for index in range(200):
        for _, text, _, program in generator.generate_questions(
            generate_scene(3, "val", index), 20
        ):
            assert clevr_layout(text) == expert_layout(program), text


@pytest.mark.parametrize(
    ("question", "layout"),
    [
        ("what colour is the cube", "find describe"),
        ("HOW MANY GREY THINGS ARE LEFT OF THE BALL?", "find relocate filter count"),
        ("How big is the thing behind the ball?", "find relocate describe"),
        ("Is the number of cubes equal to the number of balls?", "find find equal_to"),
        ("Is there a cube or a ball?", "find find or exist"),
        ("", "find describe"),
    ],
)
def test_clevr_parser_handles_free_form_input(question, layout):
    assert clevr_layout(question) == tuple(layout.split())


@pytest.mark.parametrize(
    ("question", "layout"),
    [
        ("What color is the fire hydrant?", "find describe"),
        ("What color is the hat on the man?", "find find and describe"),
        ("What is next to the sink?", "find relocate describe"),
        ("Is this a goat or a sheep?", "find find or describe"),
        ("How many kites are in the picture?", "find count"),
        ("Is there a lamp on the desk?", "find find and exist"),
        ("Can you see a fence?", "find is_present"),
        ("Are there more cats than dogs?", "find find greater_than"),
        ("Are there fewer men than women?", "find find less_than"),
        ("Are there as many cups as plates?", "find find equal_to"),
        ("Is the tie the same color as the shirt?", "find find compare"),
    ],
)
def test_vqa_parser_returns_expected_layout(question, layout):
    assert vqa_layout(question) == tuple(layout.split())


PHRASES = [
    "there is a",
    ";",
    "it",
    "its",
    "is",
    "are",
    "are there",
    "do",
    "what",
    "how many",
    "the number of",
    "more",
    "fewer",
    "than",
    "and",
    "or",
    "the same",
    "as",
    "the same size as",
    "left of the red cube",
    "behind the ball",
    "on",
    "the dog",
    "'s",
    "n't",
    "?",
]


@pytest.mark.parametrize("parse", [clevr_layout, vqa_layout])
@settings(derandomize=True, deadline=None, max_examples=400)
@given(st.text(max_size=40) | st.lists(st.sampled_from(PHRASES), max_size=30).map(" ".join))
def test_parsers_return_valid_layout_for_any_text(parse, question):
    assert len(build_tree(parse(question))) <= MAX_MODULES


def test_overlong_chains_are_truncated_to_outer_relations():
    chain = "red cubes" + " left of the blue ball" * 5
    layout = clevr_layout(f"Are there more {chain} than {chain}?")
    assert layout == ("find", "relocate", "filter") * 2 + ("greater_than",)
