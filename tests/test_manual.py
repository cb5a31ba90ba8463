"""Checks that the manual's links resolve, and runs its shell commands and Python examples.

Small substitutes replace hub models and public datasets. Benchmark blocks are skipped, and long
training commands and `ui` only have their options validated.
"""

import json
import re
import shlex
import shutil
from itertools import pairwise
from pathlib import Path

import pytest

from askwhy.v1.types_pb2 import CONTEXT_KIND_DOCUMENTS, CONTEXT_KIND_IMAGE, CONTEXT_KIND_PASSAGE
from askwhy_server import local
from askwhy_server.cli.train import train
from askwhy_server.cli.ui import ui
from askwhy_server.inference.config import DEFAULT_MODELS, ModelSettings
from askwhy_server.reference_models.training import resolve_settings
from askwhy_server.server.config import ServerSettings
from askwhy_server.server.local import serve_in_background
from tests.tiny import PASSAGE, QUESTION

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
PICKER = "examples.sentence_picker:build"
TINY_FAMILIES_BY_HUB_NAME = {
    "google/flan-t5-small": "t5",
    "deepset/roberta-base-squad2": "roberta",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "llama",
}
PLACEHOLDER_MODELS = ("my-org/my-model", "candidate", "my_package.qa:build")
RECORDS_BY_FILE_PATTERN = {
    r"\.tsv$": {"question": "Who won the most gold?", "table": "examples/medals.csv"},
    r"CLEVR|OpenEnded|qa\.894": {"question": "What color is it?", "image": "examples/house.png"},
}


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def find_commands(page):
    text = "".join(block for block in find_code_blocks(page, "sh") if "-m benchmarks" not in block)
    text = text.replace("\\\n", "").replace("$JOB_COMPLETION_INDEX", "0").replace("/shared/", "sh/")
    lines = re.findall(r"^(?:askwhy|torchrun .* askwhy_server) (.*)", text, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def parametrize_pages(predicate):
    return pytest.mark.parametrize(
        "page", list(filter(predicate, PAGES)), ids=lambda page: str(page.relative_to(ROOT))
    )


@parametrize_pages(Path.exists)
def test_links_resolve_to_files_and_headings(page):
    def is_valid_link(file, anchor):
        target = page.parent / file if file else page
        if not anchor or not target.exists():
            return target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
        return anchor in {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings}

    links = re.findall(r'(?:\]\(|src=")(?!https?:)([^)#"]*)#?([^)"]*)', page.read_text())
    assert [link for link in links if not is_valid_link(*link)] == []


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """Change to a temporary working directory that contains a copy of examples/."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=lambda *_: ["node"])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ASKWHY_CACHE", str(tmp_path / "cache"))


def get_substitute_data(name):
    if Path(name).exists():
        return name
    for pattern, record in RECORDS_BY_FILE_PATTERN.items():
        if re.search(pattern, name):
            lines = (json.dumps(record | {"answer": answer}) for answer in "abcd")
            Path("substitute.jsonl").write_text("\n".join(lines))
            return "substitute.jsonl"
    return "examples/questions.csv"


@parametrize_pages(find_commands)
def test_every_command_runs(
    page, working_directory, cli, tiny_model, processes, monkeypatch, request
):
    monkeypatch.setitem(DEFAULT_MODELS, CONTEXT_KIND_PASSAGE, PICKER)
    monkeypatch.setitem(DEFAULT_MODELS, CONTEXT_KIND_DOCUMENTS, PICKER)
    monkeypatch.setitem(DEFAULT_MODELS, CONTEXT_KIND_IMAGE, tiny_model("blip"))
    models = dict.fromkeys(PLACEHOLDER_MODELS, PICKER) | {
        hub_name: tiny_model(family) for hub_name, family in TINY_FAMILIES_BY_HUB_NAME.items()
    }

    def start_server(_):
        server_context = serve_in_background(ServerSettings(model=ModelSettings(PICKER)))
        request.addfinalizer(lambda: server_context.__exit__(None, None, None))
        return server_context.__enter__().address

    def create_reference_audit(output_directory):
        assert cli("audit", "examples/questions.csv", "--out", output_directory).status == 0
        return output_directory

    substitutes_by_option = {
        "--model": lambda name: models.get(name, name),
        "--attribution-model": models.get,
        "--base-url": lambda _: request.getfixturevalue("chat_server").url,
        "--server": start_server,
        "--against": create_reference_audit,
        "--count": lambda count: min(int(count), 400),
    }
    for arguments in find_commands(page):
        if arguments[0] == "serve":
            processes.start_server("all", "--model", PICKER, *arguments[1:]).wait_until_ready()
        elif arguments[0] == "ui":  # It serves until it is interrupted.
            ui.make_context("ui", arguments[1:])
        elif arguments[0] == "train" and not re.search(r"\bsteps=\d\b", " ".join(arguments)):
            parameters = train.make_context("train", arguments[1:]).params
            resolve_settings(parameters["network"], parameters["preset"], parameters["overrides"])
            needs_substitute = parameters["network"] == "show-ask-attend"
            models[str(parameters["out"])] = (
                tiny_model("blip") if needs_substitute else parameters["network"]
            )
        else:
            if arguments[0] in ("evaluate", "audit"):
                arguments[1] = get_substitute_data(arguments[1])
            pairs = pairwise(arguments)
            result = cli(
                arguments[0],
                *(substitutes_by_option.get(option, str)(argument) for option, argument in pairs),
            )
            assert result.status == 0, (arguments, result.err)


@pytest.mark.hub
@parametrize_pages(lambda page: find_code_blocks(page, "python"))
def test_every_python_example_runs(page, working_directory, capsys):
    record = {"question": QUESTION, "passage": PASSAGE, "answer": "Mara Voss"}
    Path("questions.jsonl").write_text(json.dumps(record))
    for code in find_code_blocks(page, "python"):
        with local("qanet") as client:
            namespace = {"client": client, "askwhy": client, "my_model": lambda *_: "Mara Voss"}
            exec(code, namespace | {"question": QUESTION, "text": PASSAGE, "passage": PASSAGE})
        stdout = capsys.readouterr().out
        if re.search(r"\b(why|explanation)\.answer", code):
            assert stdout.startswith("Mara Voss")
        else:
            assert ("print" in code) == bool(stdout)


def test_notebook_renders_colored_explanations(monkeypatch):
    monkeypatch.chdir(ROOT / "examples")
    namespace, html_outputs = {}, []
    for cell in json.loads(Path("explain.ipynb").read_text())["cells"]:
        if cell["cell_type"] == "code":
            *statements, last_expression = cell["source"]
            exec("".join(statements), namespace)
            html_outputs.append(eval(last_expression, namespace)._repr_html_())
    for html, answer in zip(html_outputs, ("Mara Voss", "Norway"), strict=True):
        assert answer in html
        assert len(set(re.findall(r"color: (#\w+)", html))) > 2
