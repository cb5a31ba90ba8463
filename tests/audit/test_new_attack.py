"""Registering an attack makes it work in every command, and existing audits still resume."""

import io
import json

from PIL import Image

from askwhy.v1.types_pb2 import CONTEXT_KIND_IMAGE, Context
from askwhy_server.attack.perturbations import ATTACKS
from askwhy_server.attack.perturbations.base import Attack, Perturbation
from askwhy_server.datasets import read_dataset
from tests.attack import rule_based_models

FAST_OPTIONS = "--limit", 3, "--search", 0, "--no-overstability"


def perturb_year(attack_input):
    contexts = (
        Context(passage=attack_input.context.passage.replace(year, "1850"))
        for year in ("1911", "@")
    )
    return [
        tuple(Perturbation("year changed", attack_input.question, context) for context in contexts)
    ]


REDATE = Attack("redate", "Changing the year", "changing nothing", perturb_year)


def encode_solid_image(color):
    Image.new("RGB", (4, 4), color).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def perturb_image(attack_input):
    contexts = (Context(image=encode_solid_image(color)) for color in ("black", "yellow"))
    return [
        tuple(Perturbation("repainted", attack_input.question, context) for context in contexts)
    ]


class BrightnessModel(rule_based_models.FirstWord):
    kind = "image"

    def answers(self, image):
        return ["unknown", *["light" if image.getpixel((0, 0))[0] else "dark"] * 3]

    def encode(self, image):
        return super().encode("")


def test_registered_attack_appears_in_terminal_summary_and_page(
    run_audit, cli, get_address, monkeypatch
):
    monkeypatch.setitem(ATTACKS, REDATE.name, REDATE)
    server = get_address(rule_based_models.FIRST_WORD)
    output = cli(
        "attack",
        rule_based_models.QUESTION,
        "--passage",
        rule_based_models.PASSAGE,
        "--server",
        server,
    ).out
    assert "(year changed) -> 1850" in output
    result = run_audit("out", "--search", 0, "--no-overstability")
    metrics = result.summary["attacks"]["redate"]
    assert (metrics["broke"], metrics["control_score"]) == (10, 100)
    assert "Changing the year takes F1 from 100.0" in (result.directory / "report.html").read_text()


def test_audit_started_before_attack_was_registered_resumes_without_it(run_audit, monkeypatch):
    before = run_audit("out", *FAST_OPTIONS)
    run_audit("some", *FAST_OPTIONS, "--attack", "prefix")
    monkeypatch.setitem(ATTACKS, REDATE.name, REDATE)
    assert run_audit("out", *FAST_OPTIONS).summary == before.summary
    assert "differs in --attack" in run_audit("some", *FAST_OPTIONS).err


def test_exported_failure_references_perturbed_image(run_audit, tmp_path, monkeypatch):
    repaint = Attack("repaint", "Repainting", "tinting", perturb_image, kinds=(CONTEXT_KIND_IMAGE,))
    monkeypatch.setitem(ATTACKS, repaint.name, repaint)
    (tmp_path / "white.png").write_bytes(encode_solid_image("white"))
    row = {"question": "When is it?", "image": "white.png", "answers": ["light"]}
    data = rule_based_models.write_jsonl(tmp_path / "images.jsonl", [row])
    directory = run_audit("out", model=f"{__name__}:BrightnessModel", data=data).directory
    failures = read_dataset(directory / "failures.jsonl").examples
    assert failures[-1].load_context().image == encode_solid_image("black")
    record = json.loads((directory / "attack/000000.jsonl").read_text())
    assert record["report"]["results"][-1]["controls"][0]["context"] == {"image": ""}
