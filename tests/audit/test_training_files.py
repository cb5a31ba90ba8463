"""The training files of an audit, and the gate's refusal of training questions."""

import json
import shutil
from collections import Counter

import pytest
from click.testing import CliRunner

from askwhy import InvalidInput
from askwhy_server import run_audit
from askwhy_server.audit.training_questions import KEYS_FILENAME, describe_training_overlap
from askwhy_server.datasets import read_dataset
from askwhy_server.storage.digests import compute_file_digest
from examples import fine_tune
from tests.attack import planted_models, rule_based_models
from tests.attack.rule_based_models import FIRST_WORD, write_jsonl

SOUND_READER = f"{planted_models.__name__}:SoundReader"


def read_rows(directory):
    extractive = json.loads((directory / "training/extractive.json").read_text())["data"]
    chat = map(json.loads, (directory / "training/chat.jsonl").read_text().splitlines())
    return extractive, list(chat)


@pytest.fixture(scope="module")
def document_audit(tmp_path_factory):
    directory = tmp_path_factory.mktemp("training")
    rows = [row | {"system": "Be brief."} for row in planted_models.generate_records(10)]
    data = write_jsonl(directory / "data.jsonl", rows)
    run_audit(data, directory / "out", model=SOUND_READER, limit=4, training_questions=100)
    return directory / "out"


def test_each_unaudited_question_has_a_clean_row_and_one_for_each_attack(document_audit):
    extractive, chat = read_rows(document_audit)
    assert [row["id"] for row in extractive] == [row["id"] for row in chat]
    assert Counter(row["attack"] for row in chat) == dict.fromkeys(
        [
            *("clean", "typos-unguided", "document-injection", "evidence-edit"),
            *("evidence-removal-unguided", "document-order"),
        ],
        6,
    )
    audited_ids = {
        example.id for example in read_dataset(document_audit.parent / "data.jsonl").sample(4, 0)
    }
    assert audited_ids.isdisjoint(row["id"].partition("/")[0] for row in chat)


def test_training_answers_are_those_of_a_sound_reader(document_audit):
    reader = planted_models.SoundReader()
    for row, chat_row in zip(*read_rows(document_audit), strict=True):
        subject = planted_models.STRUCTURES[int(row["id"].partition("/")[0].removeprefix("q"))]
        year = reader.read_years(row["context"]).get(subject)
        start = row["context"].index(f"{subject} opened in {year}") if year else 0
        assert row["answers"] == {
            "text": [year] if year else [],
            "answer_start": [start + len(f"{subject} opened in ")] if year else [],
        }
        assert chat_row["completion"] == [{"role": "assistant", "content": year or "I don't know."}]
        system, user = chat_row["prompt"]
        assert system == {"role": "system", "content": "Be brief."}
        assert user["content"].startswith(row["context"])
        assert user["content"].endswith(row["question"])


def test_distractors_are_appended_and_prepended_with_exact_offsets(
    cli, get_address, data, tmp_path
):
    options = "--limit", 3, "--training-questions", 5, "--attack", "addsent", "--attack", "subject"
    result = cli(
        "audit", data, "--out", tmp_path / "out", "--server", get_address(FIRST_WORD), *options
    )
    assert result.status == 0 and f"Training files: {tmp_path / 'out/training'}" in result.err
    rows, _ = read_rows(tmp_path / "out")
    assert [row["attack"] for row in rows] == ["clean", "addsent-appended", "addsent-prepended"] * 5
    for clean, appended, prepended in zip(rows[::3], rows[1::3], rows[2::3], strict=True):
        assert appended["context"].startswith(f"{clean['context']} ")
        assert prepended["context"].endswith(f" {clean['context']}")
        (start,) = clean["answers"]["answer_start"]
        assert clean["context"].startswith(clean["answers"]["text"][0], start)
        assert appended["answers"] == clean["answers"]
        shift = len(prepended["context"]) - len(clean["context"])
        assert prepended["answers"] == clean["answers"] | {"answer_start": [start + shift]}


def test_questions_about_an_audited_passage_are_not_for_training(tmp_path):
    rows = [row | {"passage": "It was 1911."} for row in rule_based_models.generate_records(4)]
    data = write_jsonl(tmp_path / "data.jsonl", rows)
    with pytest.raises(InvalidInput, match="give a --limit that leaves some out"):
        run_audit(data, tmp_path / "out", model=FIRST_WORD, limit=2, training_questions=2)


@pytest.mark.parametrize("gate", ["against", "min_score"])
def test_gate_refuses_training_questions_despite_other_documents(document_audit, tmp_path, gate):
    (model := tmp_path / "model").mkdir()
    shutil.copy(document_audit / "training" / KEYS_FILENAME, model)
    rows = [
        row | {"documents": row["documents"][:2]} for row in planted_models.generate_records(10)
    ]
    data = write_jsonl(tmp_path / "data.jsonl", rows)
    options = {"against": document_audit} if gate == "against" else {"min_score": 50}
    with pytest.raises(InvalidInput, match="was trained on 6 of these 10 questions"):
        run_audit(data, tmp_path / "out", model=model, **options)


def test_checkpoint_of_askwhy_train_is_recognized_by_its_data_file(data, tmp_path):
    (tmp_path / "network.json").touch()
    record = tmp_path / "training.json"
    record.write_text(json.dumps({"run": {"data digest": compute_file_digest(data)}}))
    assert describe_training_overlap(tmp_path, data, []) == f"{tmp_path} was trained on {data}"
    assert describe_training_overlap(tmp_path, record, []) is None
    record.write_text("{")
    with pytest.raises(InvalidInput, match=r"cannot read .*training\.json"):
        describe_training_overlap(tmp_path, data, [])


def test_example_fine_tunes_and_gates_a_model(tiny_model, data, tmp_path):
    options = "--limit", 4, "--attack", "addsent", "--epochs", 2, "--max-drop", 100
    arguments = [data, "--out", tmp_path, "--model", tiny_model("distilbert"), *options]
    result = CliRunner().invoke(fine_tune.main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0 and "The gate passed" in result.output
    summary = json.loads((tmp_path / "after/summary.json").read_text())
    assert (summary["comparison"]["count"], summary["comparison"]["same_model"]) == (4, False)
    with pytest.raises(InvalidInput, match="was trained on 26 of these 30 questions"):
        run_audit(data, tmp_path / "all", model=tmp_path / "model", against=tmp_path / "before")


def test_example_labels_the_answer_tokens(tiny_model):
    tokenizer = fine_tune.hf.AutoTokenizer.from_pretrained(tiny_model("distilbert"))
    context = f"{'The weather was mild. ' * 100}Mara Voss built the Kell bridge."
    answers = {"text": ["Mara Voss"], "answer_start": [context.index("Mara")]}
    row = {"question": "Who built the Kell bridge?", "context": context, "answers": answers}
    labels = [
        tokenizer.decode(w["input_ids"][w["start_positions"] : w["end_positions"] + 1])
        for w in fine_tune.tokenize_row(tokenizer, row)
    ]
    assert labels == ["[CLS]", "mara voss"]
