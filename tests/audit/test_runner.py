import json

import pytest

from tests import tiny
from tests.attack import rule_based_models
from tests.attack.rule_based_models import FIRST_WORD, ROBUST_MODEL

FAST_OPTIONS = ("--attack", "prefix", "--no-overstability")


def get_weaknesses(summary):
    return {name for name, metrics in summary["attacks"].items() if metrics["weakness"]}


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_first_word_model_is_reported_as_overstable(run_audit):
    result = run_audit("out")
    summary, overstability = result.summary, result.summary["overstability"]
    assert (result.status, summary["count"], summary["original"]) == (0, 30, 100)
    assert summary == json.loads((result.directory / "summary.json").read_text())
    assert set(overstability["ranking"][:3]) == {"when", "where", "who"}
    assert overstability["curve"][3] == {
        "words": 3,
        "score": 100,
        "relative": 100,
        "content_kept": 0,
    }
    assert overstability["overstable_at"] <= 3
    assert get_weaknesses(summary) == {"prefix", "phrase-search", "subject", "reduction"}
    prefix = summary["attacks"]["prefix"]  # Control prefixes also change the first word.
    assert (prefix["original"], prefix["score"], prefix["control_score"]) == (100, 0, 0)
    assert (
        "This model ignores most of the question." in (result.directory / "report.html").read_text()
    )


def test_robust_model_has_no_weakness(run_audit):
    result = run_audit("out", model=ROBUST_MODEL)
    summary = result.summary
    assert (summary["original"], get_weaknesses(summary)) == (100, set())
    assert summary["overstability"]["overstable_at"] is None
    assert all(
        attack["queries"] == attack["control_queries"] > 0 for attack in summary["attacks"].values()
    )
    assert (result.directory / "failures.jsonl").read_text() == ""


def test_phrase_search_uses_only_selection_split(run_audit):
    result = run_audit("out", "--attack", "phrase-search")

    def read_ids(*stages):
        files = (file for stage in stages for file in (result.directory / stage).iterdir())
        return {record["id"] for file in files for record in read_jsonl(file)}

    selection_ids, evaluation_ids = read_ids("phrases-1", "phrases-2"), read_ids("attack")
    assert (len(selection_ids), len(evaluation_ids), selection_ids & evaluation_ids) == (
        9,
        21,
        set(),
    )
    assert len(result.summary["attacks"]["phrase-search"]["edits"]) == 3


@pytest.mark.parametrize(("gold", "metric"), [(True, "f1"), (False, "stability")])
def test_evaluate_replays_exported_failures(run_audit, cli, get_address, tmp_path, gold, metric):
    data = rule_based_models.write_jsonl(
        tmp_path / "user.jsonl", rule_based_models.generate_records(10, gold)
    )
    result = run_audit("out", *FAST_OPTIONS, "--attack", "subject", data=data)
    assert (result.summary["metric"], result.summary["attacks"]["prefix"]["broke"]) == (metric, 7)
    for file, model, score in [
        ("failures.jsonl", FIRST_WORD, 0),
        ("failures.jsonl", ROBUST_MODEL, 100),
        ("unchanged.jsonl", FIRST_WORD, 100),
    ]:
        replay = json.loads(
            cli("evaluate", result.directory / file, "--server", get_address(model), "--json").out
        )
        assert (replay["count"], replay["score"]) == (7, score)


def test_image_failures_replay_from_another_directory(cli, tiny_model, tmp_path):
    (tmp_path / "ball.png").write_bytes(tiny.draw_image())
    rows = [{"question": f"What {word} is it?", "image": "ball.png"} for word in ("color", "ball")]
    data, output_directory = (
        rule_based_models.write_jsonl(tmp_path / "user.jsonl", rows),
        tmp_path / "deep" / "out",
    )
    model = "--model", tiny_model("blip"), "--max-answer-tokens", 3
    assert cli("audit", data, "--out", output_directory, *FAST_OPTIONS, *model).status == 0
    assert (
        json.loads(cli("evaluate", output_directory / "failures.jsonl", *model, "--json").out)[
            "score"
        ]
        == 0
    )
    assert "data:image/jpeg" in (output_directory / "report.html").read_text()


def test_rates_are_null_without_correct_answers(run_audit, tmp_path):
    rows = [row | {"answers": ["never"]} for row in rule_based_models.generate_records(1)]
    summary = run_audit(
        "out", data=rule_based_models.write_jsonl(tmp_path / "wrong.jsonl", rows)
    ).summary
    assert {metrics["success_rate"] for metrics in summary["attacks"].values()} == {None}
    assert summary["overstability"]["curve"][0]["relative"] is None


def test_invalid_rows_are_reported_and_skipped(run_audit, tmp_path):
    valid_rows = [
        f"{row['question']};{row['passage']};{row['answers'][0]}"
        for row in rule_based_models.generate_records(4)
    ]
    invalid_rows = [
        f";{rule_based_models.PASSAGE};1911",
        f"{'When ' * 50};{rule_based_models.PASSAGE};1911",
        "Who?;Text;",
    ]
    data = tmp_path / "saved.csv"
    data.write_text(
        "\n".join(["Our set", " Question ;CONTEXT;Answer", "", *invalid_rows, *valid_rows]),
        "utf-8-sig",
    )
    result = run_audit("out", *FAST_OPTIONS, data=data)
    assert [result.summary[name] for name in ("count", "skipped", "refused")] == [4, 2, 1]
    assert result.summary["problems"] == [
        "line 4: question is empty",
        "question line-6: no gold answer, though most rows have one",
        "question line-5: question is too long for this model",
    ]
    assert "line 4: question is empty" in (result.directory / "report.html").read_text()


def test_model_error_skips_one_question_but_persistent_error_aborts_audit(run_audit, tmp_path):
    rows = [
        *rule_based_models.generate_records(3),
        {"question": "Crash?", "passage": "Text.", "answers": ["a"]},
    ]
    result = run_audit(
        "one", *FAST_OPTIONS, data=rule_based_models.write_jsonl(tmp_path / "one.jsonl", rows)
    )
    assert (result.status, result.summary["count"], result.summary["refused"]) == (0, 3, 1)
    result = run_audit(
        "all",
        *FAST_OPTIONS,
        data=rule_based_models.write_jsonl(tmp_path / "all.jsonl", rows[3:] * 2),
    )
    assert result.status == 3 and "internal error" in result.err
    assert not (result.directory / "attack").exists()


def test_published_variants_form_one_attack_on_their_original(run_audit, tmp_path):
    def build_paragraph(name, passage):
        qa_pair = {
            "id": name,
            "question": rule_based_models.QUESTION,
            "answers": [{"text": "1911"}],
        }
        return {"context": passage, "qas": [qa_pair]}

    distractor = "The sailor will paint the red bridge in 1850 at Orn with Bo."
    paragraphs = [
        build_paragraph("a", rule_based_models.PASSAGE),
        build_paragraph(
            "a-high-conf-turk0", f"{rule_based_models.PASSAGE} Bo will paint the red tower."
        ),
        build_paragraph("a-high-conf-turk1", f"{distractor} {rule_based_models.PASSAGE}"),
    ]
    data = tmp_path / "addsent.json"
    data.write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    summary = run_audit("out", data=data).summary
    published, groups = summary["attacks"]["addsent-published"], summary["published_sentences"]
    assert (summary["count"], published["queries"], published["score"]) == (1, 2, 0)
    assert (groups["others"], groups["others_failed"]) == (2, 50)
