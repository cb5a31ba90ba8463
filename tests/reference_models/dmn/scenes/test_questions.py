import re
from collections import Counter, defaultdict

import pytest

from askwhy_server.datasets.clevr import read_clevr_questions
from askwhy_server.reference_models.dmn.scenes.questions import QuestionGenerator
from askwhy_server.reference_models.dmn.scenes.scene_graph import (
    ATTRIBUTES,
    SceneObject,
    generate_scene,
)
from tests.reference_models.dmn.scenes.reference_executor import (
    NonUniqueReference,
    compute_answer,
    execute_program,
)

CANONICAL_WORDS = {
    "big": "large",
    "tiny": "small",
    "matte": "rubber",
    "shiny": "metal",
    "metallic": "metal",
    "ball": "sphere",
    "block": "cube",
}
ANSWERS = {"yes", "no", *map(str, range(11))}.union(*ATTRIBUTES.values())
VALUES = ANSWERS - {"yes", "no"} | {"left", "right", "behind", "front"}


def iterate_questions(split):
    for question in split.questions:
        yield question, question["program"], split.scenes[question["image_index"]]


def extract_values(question):
    words = re.findall(r"\w+", question.lower().replace("how big", ""))
    canonical = [
        CANONICAL_WORDS.get(word.removesuffix("s"), word.removesuffix("s")) for word in words
    ]
    return [word for word in canonical if word in VALUES]


def test_programs_have_unique_references_and_return_stored_answers(generated_split):
    for question, program, scene in iterate_questions(generated_split):
        assert compute_answer(program, scene) == question["answer"], question["question"]


def test_question_text_contains_exactly_the_program_values(generated_split):
    for question, program, _ in iterate_questions(generated_split):
        expected = [value for node in program for value in node["value_inputs"]]
        actual = extract_values(question["question"])
        assert sorted(actual) == sorted(expected), question["question"]


def test_question_text_matches_last_program_function(generated_split):
    patterns = {
        "greater_than": "more|greater",
        "less_than": "fewer|less",
        "equal_integer": "equal|same",
        "count": "how many|what number",
        "exist": "is there|are there|are any",
        "query_size": "what size|the size|its size|how big",
        "query_material": "what material|the material|its material|made of",
    }
    for question, program, _ in iterate_questions(generated_split):
        function = program[-1]["function"]
        pattern = patterns.get(function) or function.partition("_")[2]
        assert re.search(pattern, question["question"].lower()), question["question"]


def test_question_text_lists_relations_in_reverse_program_order(generated_split):
    for question, program, _ in iterate_questions(generated_split):
        if ";" not in question["question"] and all(len(node["inputs"]) < 2 for node in program):
            relations = [
                node["value_inputs"][0] for node in program if node["function"] == "relate"
            ]
            assert re.findall("left|right|behind|front", question["question"]) == relations[::-1]


def test_ablating_any_relation_changes_the_result(generated_split):
    for question, program, scene in iterate_questions(generated_split):
        values = execute_program(program, scene)
        # For a boolean answer, the ablation must change the inputs of the function node.
        result_indices = program[-1]["inputs"] if isinstance(values[-1], bool) else [-1]
        for index, node in enumerate(program):
            if node["function"] == "relate":
                try:
                    ablated = execute_program(program, scene, ablated_index=index)
                except NonUniqueReference:
                    continue
                assert any(ablated[i] != values[i] for i in result_indices), question["question"]


def test_queried_attribute_is_never_a_filter(generated_split):
    for question, program, _ in iterate_questions(generated_split):
        for node in program:
            if node["function"].startswith(("query_", "same_")):
                filter_function = "filter_" + node["function"].partition("_")[2]
                ancestor = program[program[node["inputs"][0]]["inputs"][0]]
                while ancestor["function"].startswith("filter_"):
                    assert ancestor["function"] != filter_function, question["question"]
                    ancestor = program[ancestor["inputs"][0]]


def test_programs_are_unique_within_each_scene(generated_split):
    records = generated_split.questions
    assert len({(record["image_index"], str(record["program"])) for record in records}) == 9000


def test_family_frequencies_match_clevr(generated_split):
    questions = read_clevr_questions(generated_split.summary.questions_file)
    families = Counter(question.family for question in questions)
    hops = dict.fromkeys(("zero_hop", "one_hop", "two_hop", "three_hop"), 600)
    others = {"same_attribute": 2800, "compare_attribute": 1600, "compare_integer": 900}
    assert families == pytest.approx(hops | others | {"and": 500, "or": 800}, rel=0.02)


def test_majority_answer_baseline_per_template_is_below_half():
    generator, answers = QuestionGenerator(0, "val"), defaultdict(Counter)
    for index in range(3000):
        for question in generator.generate_questions(generate_scene(0, "val", index), 15):
            answers[question.question_family_index][question.answer] += 1
    assert sum(max(counts.values()) for counts in answers.values()) < 0.43 * 45_000
    assert max(max(counts.values()) / counts.total() for counts in answers.values()) < 0.55
    assert set().union(*answers.values()) == ANSWERS


def test_generated_questions_include_simple_wordings(generated_split):
    texts = "\n".join(question["question"] for question in generated_split.questions)
    for pattern in (r"How many (things|objects) are there\?", r"What color is the \w+ \w+\?"):
        assert re.search(f"^{pattern}$", texts, re.MULTILINE)


def test_generation_terminates_for_scene_of_identical_objects():
    attributes = ("small", "red", "metal", "cube")
    scene = tuple(SceneObject(attributes, 20 * index, 20 * index) for index in (1, 2, 3))
    questions = QuestionGenerator(0, "train").generate_questions(scene, 100)
    assert questions
    assert not any(node.function == "unique" for question in questions for node in question.program)
