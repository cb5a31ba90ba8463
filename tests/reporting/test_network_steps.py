import base64
import io
import re
import subprocess
import sys

import pytest
from PIL import Image
from rich.console import Console

from askwhy import Client, network_steps
from askwhy.requests import make_context
from askwhy.v1.attribution_pb2 import Explanation, Step
from askwhy.v1.types_pb2 import CHOICE_KIND_MODULE
from askwhy_server.reporting.page import render_explanation_page
from askwhy_server.reporting.terminal import render_explanation
from tests.reporting import step_models

MARKUP = "<img src=x>[red]\x1b[2J"


def explain_with_adapter(adapter, question, **context):
    with step_models.serve_adapter(adapter) as address, Client(address) as client:
        return client.explain(question, **context), make_context(**context)


def render_to_text(explanation, context, **options):
    console = Console(file=io.StringIO(), width=80, markup=False, **options)
    console.print(render_explanation(explanation, context))
    return console.file.getvalue()


@pytest.fixture(scope="module")
def program():
    return explain_with_adapter(
        step_models.TableProgramAdapter, "Who won most gold?", table=step_models.MEDALS_CSV.encode()
    )


@pytest.fixture(scope="module")
def layout():
    Image.new("RGB", (60, 40), "white").save(file := io.BytesIO(), "PNG")
    return explain_with_adapter(
        step_models.UnfaithfulAttentionAdapter,
        "Is there a red ball or cube?",
        image=file.getvalue(),
    )


def test_terminal_shows_program_and_alignment_matrix(program):
    lines = [line.split() for line in render_to_text(*program).splitlines()]
    assert ["Program", "max", "(Gold)", "->", "print", "(Nation)"] in lines
    assert ["Question", "Who", "won", "most", "gold?", "[match]", "[prior]"] in lines
    assert ["*op", "1", "*col", "1", "op", "2", "col", "2"] in lines
    assert ["[match]:", "a", "cell"] in lines
    assert ["gold", ".", "+0.78", ".", "."] in lines
    assert ["[match]", ".", ".", "-0.11", "."] in lines
    assert ["operator", "2", "print", "0.622", "print", "needs", "no", "question"] in lines


def test_page_dims_insignificant_selections_and_marks_used_columns(program):
    page = render_explanation_page(*program)
    headings = re.findall(r'<th scope="col"( class="idle")?.*?<strong>(.*?)<', page)
    is_dimmed = {value: bool(idle) for idle, value in headings}
    assert is_dimmed == {"max": False, "Gold": False, "print": True, "Nation": True}
    assert re.findall("<th><mark>(.*?)<", page) == ["Nation", "Gold"]
    assert "<td>Tarn</td>" in page


def test_selection_without_effect_is_labeled():
    explanation, context = explain_with_adapter(
        step_models.TableProgramAdapter, "How many?", table=step_models.MEDALS_CSV.encode()
    )
    assert network_steps.build_program(explanation) == [("first", False), ("count", True)]
    assert render_to_text(explanation, context).count("  no effect on the answer") == 3


def test_terminal_shows_module_tree_with_attention_and_attribution(layout):
    lines = [line.rstrip() for line in render_to_text(*layout).splitlines()]
    tree = lines[[line.split()[:1] for line in lines].index(["Layout"]) + 1 :][:4]
    assert [re.split(r"(?<=\w)  +", line) for line in tree] == [
        ["  4 exist", "there", "needs no question"],
        ["  `-3 or", "there", "or +0.72"],
        ["    |-1 find", "there", "needs no question"],
        ["    `-2 find", "there", "needs no question"],
    ]


def test_attention_maps_render_as_ascii_or_color_overlay(layout):
    plain = [line.split() for line in render_to_text(*layout).splitlines()]
    left, right, dark = "@" * 8 + "." * 16, "." * 16 + "@" * 8, "." * 24
    assert plain.count([left, dark, left]) == plain.count([dark, right, right]) == 4
    colored = render_to_text(*layout, force_terminal=True, color_system="truecolor", no_color=False)
    assert "48;2;255;235;160m▀" in colored and "48;2;115;115;115m▀" in colored


def test_page_highlights_attended_image_regions(layout):
    maps = re.findall(r'base64,([^"]*)" alt="Where module (\d)', render_explanation_page(*layout))
    corners = {}
    for data, number in maps:
        grayscale = Image.open(io.BytesIO(base64.b64decode(data))).convert("L")
        corners[number] = [grayscale.getpixel(pixel) > 128 for pixel in [(9, 9), (-9, -9), (9, -9)]]
    assert corners == {"3": [1, 1, 0], "1": [1, 0, 0], "2": [0, 1, 0]}


def test_outline_includes_every_root_of_disconnected_layout():
    modules = [("a", [0, 7]), ("b", []), ("c", [1, 1])]
    steps = [Step(kind=CHOICE_KIND_MODULE, value=name, inputs=inputs) for name, inputs in modules]
    assert network_steps.format_outline(Explanation(steps=steps)) == "a, c(b)"


@pytest.mark.parametrize("fixture_name", ["program", "layout"])
def test_all_step_text_is_escaped(fixture_name, request):
    original, context = request.getfixturevalue(fixture_name)
    explanation = Explanation.FromString(original.SerializeToString())
    explanation.answer = MARKUP
    for target in (explanation, *explanation.steps):
        target.words[0].text = MARKUP
        target.markers.add(label=MARKUP, meaning=MARKUP, score=1)
    for step in explanation.steps:
        step.name = step.value = step.detail = step.baseline_value = MARKUP
    assert "\x1b" not in render_to_text(explanation, context) and "[red]" in render_to_text(
        explanation, context
    )
    for page in (render_explanation_page(explanation, context), explanation._repr_html_()):
        assert "<img src=x" not in page and "&lt;img src=x" in page


def test_notebook_and_page_render_same_question_html(program):
    heading = re.search('<h1 dir="auto">(.*)</h1>', render_explanation_page(*program))[1]
    html = program[0]._repr_html_()
    assert heading in html and re.search("color: #ff4040[^>]*>most<", heading)
    assert ">Kell</strong>" in html and "<h2>Program</h2>" in html


def test_notebook_rendering_imports_only_grpcio_and_protobuf():
    code = """if 1:
        import sys, grpc, google.protobuf.message
        before = set(sys.modules)
        import askwhy
        askwhy.Explanation()._repr_html_()
        print(*{name.partition(".")[0] for name in sys.modules.keys() - before})
    """
    imported_modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert set(imported_modules) - sys.stdlib_module_names <= {"askwhy", "google", "grpc"}
