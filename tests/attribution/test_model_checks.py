import json

import pytest

from tests.fault_models import Detached


class SingleWordVocabulary(Detached):
    def tokenize(self, question):
        tokens = super().tokenize(question)
        return [
            (token_id * (question[start:end] == "tea"), start, end)
            for token_id, start, end in tokens
        ]


def get_failed_checks(cli, model):
    result = cli("doctor", "--model", model, "--max-answer-tokens", 3, "--json")
    failed_checks = {
        check["name"]: check["fix"]
        for check in json.loads(result.out)["checks"]
        if not check["passed"]
    }
    assert result.status == bool(failed_checks)
    return failed_checks


@pytest.mark.parametrize("family", ["bert", "roberta", "bart", "llama", "gpt2", "t5", "blip"])
def test_model_checks_pass_for_every_family(family, cli, tiny_model):
    assert get_failed_checks(cli, tiny_model(family)) == {}


@pytest.mark.parametrize(
    "model",
    [
        "examples.sentence_picker:build",
        *(f"tests.fault_models:{name}" for name in ("FaultFree", "Tabular")),
    ],
)
def test_model_checks_pass_for_valid_custom_model(model, cli):
    assert get_failed_checks(cli, model) == {}


def test_active_dropout_fails_repeatability_check(cli):
    assert "dropout" in get_failed_checks(cli, "tests.fault_models:Dropout")["repeatability"]


@pytest.mark.parametrize("name", ["Detached", "HalfDetached"])
def test_detached_embedding_fails_gradient_checks(name, cli):
    failed_checks = get_failed_checks(cli, f"tests.fault_models:{name}")
    assert failed_checks.keys() == {"gradients", "completeness"}
    assert "detach()" in failed_checks["gradients"]


def test_out_of_vocabulary_question_is_rejected(cli):
    model = ("--model", f"{__name__}:SingleWordVocabulary")
    result = cli("doctor", *model)
    assert (result.status, "is out of vocabulary" in result.err) == (2, True)
    assert cli("doctor", "Is it tea?", "--passage", "It is tea. It is jam.", *model).status == 1


def test_ignored_mask_fails_batch_check(cli):
    assert get_failed_checks(cli, "tests.fault_models:IgnoredMask").keys() == {"batch companions"}
    assert "Apply the mask" in cli("doctor", "--model", "tests.fault_models:IgnoredMask").out


def test_model_checks_accept_user_supplied_context(cli, tmp_path):
    (table := tmp_path / "t.csv").write_text("Item,Price\nTea,3\nJam,5\n")
    result = cli(
        "doctor", "Is tea 3?", "--table", table, "--model", "tests.fault_models:RequiresPriceColumn"
    )
    assert (result.status, result.out.count("ok  ")) == (0, 5)
