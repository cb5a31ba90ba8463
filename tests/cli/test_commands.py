import json
import os
import re
import subprocess

import pytest

from askwhy.colors import get_color
from askwhy.v1.attribution_pb2 import Explanation
from askwhy_server.cli.main import COMMANDS
from tests import tiny
from tests.processes import ASKWHY, find_free_address
from tests.tiny import PASSAGE, QUESTION, draw_image

MODEL_ARGUMENTS = ("--model", "examples.sentence_picker:build")
EXPLAIN_ARGUMENTS = ("explain", QUESTION, "--passage", PASSAGE)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help_and_json_option(command, cli):
    result = cli(command, "--help")
    assert (result.status, "--json" in result.out) == (0, True)


def test_json_output_is_one_object_with_every_field(cli):
    explanation = json.loads(cli(*EXPLAIN_ARGUMENTS, *MODEL_ARGUMENTS, "--json").out)
    fields = Explanation.DESCRIPTOR.fields
    assert explanation.keys() == {field.name for field in fields if not field.has_presence} | {
        "trust",
        "probability",
        "baseline_probability",
    }
    assert (explanation["cached"], explanation["steps"], explanation["words"][0]["start"]) == (
        False,
        [],
        0,
    )


def test_terminal_output_is_readable_without_color(cli):
    output = cli(*EXPLAIN_ARGUMENTS, "--model", "tests.fault_models:Linear", "--verify").out
    assert "\x1b" not in output
    assert output.startswith("The model gives this answer without the question too")
    bars = re.findall(r"^  (\S+) +([+-])\d+% +([+-]*) *$", output, re.MULTILINE)
    assert [word for word, _, _ in bars] == ["Who", "built", "the", "Kell", "bridge", "?"]
    assert all(set(bar) <= {sign} for _, sign, bar in bars)
    assert "Deleted" in output


def test_color_scale_matches_paper():
    assert [get_color(score) for score in (1, 0, -1)] == ["#ff4040", "#7f8080", "#4040ff"]


def test_terminal_output_has_color_and_escapes_user_control_codes():
    env = os.environ | {"FORCE_COLOR": "1", "COLORTERM": "truecolor", "TERM": "xterm"}
    command = [
        *ASKWHY,
        "explain",
        "Who [red]built\x1b[2J it?",
        "--passage",
        PASSAGE,
        *MODEL_ARGUMENTS,
    ]
    result = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
    assert "38;2;255;64;64m" in result.stdout
    assert "\x1b[2J" not in result.stdout
    assert "Who [red]built" in re.sub(r"\x1b\[[\d;]*m", "", result.stdout)
    assert result.stderr == ""


@pytest.mark.parametrize(
    ("family", "option", "content", "expected_html"),
    [
        ("bert", "--passage-file", b"\xef\xbb\xbfMara <script>x</script> Voss", "<mark>"),
        ("t5", "--table", b"<script>;b\n1;<img src=x>\n", "<td>&lt;img src=x&gt;</td>"),
        ("blip", "--image", draw_image(), 'src="data:image/jpeg;base64,'),
    ],
)
def test_html_page_is_self_contained_and_escapes_user_text(
    family, option, content, expected_html, cli, tiny_model, tmp_path
):
    (file := tmp_path / "context").write_bytes(content)
    options = ["--model", tiny_model(family), "--max-answer-tokens", 2, "--verify"]
    result = cli(
        "explain", "</title><script>?", option, file, "--html", tmp_path / "p.html", *options
    )
    page = (tmp_path / "p.html").read_text()
    assert (result.status, expected_html in page) == (0, True)
    assert not re.search("<script|https?:|\ufeff", page)


@pytest.mark.parametrize(
    ("expected_message", "arguments"),
    [
        ("question is empty", ["explain", " ", "--passage", PASSAGE]),
        ("exactly one of --passage", ["explain", QUESTION]),
        ("cannot read 'missing.txt'", ["explain", QUESTION, "--passage-file", "missing.txt"]),
        ("image.png is not UTF-8", ["explain", QUESTION, "--passage-file", "{image}"]),
        (
            "reads passages and documents, not tables",
            ["explain", QUESTION, "--table", "{text}", *MODEL_ARGUMENTS],
        ),
        (
            "reads passages and documents, not images",
            ["explain", QUESTION, "--image", "{image}", *MODEL_ARGUMENTS],
        ),
        (
            "text.txt: image is not a JPEG",
            ["explain", QUESTION, "--image", "{text}", "--model", "tests.fault_models:Visual"],
        ),
        ("--steps", [*EXPLAIN_ARGUMENTS, "--steps", "0"]),
        ("directory missing does not exist", [*EXPLAIN_ARGUMENTS, "--html", "missing/page.html"]),
        ("would overwrite", ["explain", "Q", "--passage-file", "{text}", "--html", "{text}"]),
        ("no model directory at ./missing", [*EXPLAIN_ARGUMENTS, "--model", "./missing"]),
        ("such as mynet:build", [*EXPLAIN_ARGUMENTS, "--model", "mynet.py:build"]),
        ("text.txt names a file", [*EXPLAIN_ARGUMENTS, "--model", "{text}"]),
        ("cannot find the model", [*EXPLAIN_ARGUMENTS, "--model", "not a/model/name"]),
        (
            "BertModel, which has no supported QA head",
            [*EXPLAIN_ARGUMENTS, "--model", "{headless}"],
        ),
        ("package.module:factory", [*EXPLAIN_ARGUMENTS, "--model", "{headless}"]),
        ("cannot import missing:build", [*EXPLAIN_ARGUMENTS, "--model", "missing:build"]),
        (
            "must return a torch.nn.Module",
            [*EXPLAIN_ARGUMENTS, "--model", "tests.fault_models:build_non_module"],
        ),
        (
            "lacks kind, embedding",
            [*EXPLAIN_ARGUMENTS, "--model", "tests.fault_models:build_incomplete_module"],
        ),
        ("takes no prompt", [*EXPLAIN_ARGUMENTS, *MODEL_ARGUMENTS, "--prompt", "hello"]),
        ("prompt must hold", [*EXPLAIN_ARGUMENTS, "--model", "{t5}", "--prompt", "hello"]),
        (
            "--backend is set on that server",
            [*EXPLAIN_ARGUMENTS, "--server", "{unused_address}", "--backend", "onnx"],
        ),
        ("give a QUESTION", ["doctor", "--passage", PASSAGE]),
        ("missing.json", ["evaluate", "missing.json"]),
        ("expected HOST:PORT", ["serve", "--listen", "8080"]),
        ("--upstream", ["serve", "attribution", "--listen", "{unused_address}"]),
        ("--redis must be", ["serve", "--redis", "localhost", "--listen", "{unused_address}"]),
        ("No such command 'audti'", ["audti"]),
        ("'--seed'", ["evaluate", "{text}", "--seed", str(2**63)]),
    ],
)
def test_invalid_input_prints_one_line_and_exits_two(
    arguments, expected_message, cli, tiny_model, tmp_path
):
    (text := tmp_path / "text.txt").write_text(PASSAGE)
    (image := tmp_path / "image.png").write_bytes(draw_image())
    placeholders = {
        "headless": tiny_model("headless"),
        "t5": tiny_model("t5"),
        "unused_address": find_free_address(),
    }
    result = cli(
        *(argument.format(text=text, image=image, **placeholders) for argument in arguments)
    )
    assert (result.status, result.out) == (2, "")
    assert expected_message in result.err.splitlines()[-1]
    assert "Traceback" not in result.err


@pytest.mark.parametrize(
    ("corrupt_model", "expected_message"),
    [
        (lambda directory: (directory / "model.safetensors").write_bytes(b"cut"), "cannot load"),
        (lambda directory: (directory / "model.safetensors").unlink(), "cannot load"),
        (lambda directory: (directory / "config.json").write_text("{"), "config"),
        (lambda directory: [file.unlink() for file in directory.glob("tok*")], "tokenizer"),
        (
            lambda directory: (config := directory / "config.json").write_text(
                config.read_text().replace("BertModel", "BertForQuestionAnswering")
            ),
            "has no weights for qa_outputs",
        ),
    ],
)
def test_corrupt_model_directory_is_rejected(corrupt_model, expected_message, cli, tmp_path):
    tiny.save_model("headless" if "qa_outputs" in expected_message else "bert", tmp_path)
    corrupt_model(tmp_path)
    result = cli(*EXPLAIN_ARGUMENTS, "--model", tmp_path)
    assert (result.status, expected_message in result.err.splitlines()[-1]) == (2, True)


def test_file_name_as_passage_prints_hint(cli):
    arguments = ("explain", QUESTION, *MODEL_ARGUMENTS, "--passage")
    assert "give --passage-file" in cli(*arguments, "examples/bridge.txt").err
    assert cli(*arguments, PASSAGE * 10).err == ""


def test_html_write_error_prints_one_json_object(cli, tmp_path):
    (page := tmp_path / "page.html").symlink_to(tmp_path / "missing/page.html")
    result = cli(*EXPLAIN_ARGUMENTS, *MODEL_ARGUMENTS, "--html", page, "--json")
    assert (result.status, list(json.loads(result.out))) == (2, ["error"])


def test_evaluate_scores_valid_rows_and_reports_skipped_rows(cli, tmp_path):
    rows = [
        {
            "question": "Who built it in 1911?",
            "answers": ["Mara Voss built the Kell bridge in 1911"],
        },
        {"question": "Which river does it span, the Orn?", "answers": ["Orn river"]},
        {"question": "", "answers": ["x"]},
        {"question": "No gold?"},
    ]
    data = tmp_path / "data.jsonl"
    data.write_text("\n".join(json.dumps(row | {"passage": PASSAGE}) for row in rows))
    report = json.loads(cli("evaluate", data, *MODEL_ARGUMENTS, "--json").out)
    assert (report["count"], report["metric"], report["skipped"]) == (2, "f1", 2)
    assert (report["score"], report["exact_match"]) == (pytest.approx(100 * (1 + 2 / 3) / 2), 50)
    result = cli("evaluate", data, *MODEL_ARGUMENTS)
    assert result.out == "F1 83.3, exact match 50.0 on 2 questions; 2 rows skipped\n"
    assert "line 3" in result.err


def test_command_writes_nothing_to_standard_error_at_exit(tiny_model):
    options = ["--passage", "Mara built it.", "--model", tiny_model("distilbert")]
    result = subprocess.run([*ASKWHY, "explain", "Who?", *options], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
