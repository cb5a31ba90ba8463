"""The regression gate's verdicts, including potential false passes and false failures."""

import json

from askwhy import InvalidInput
from tests.attack import rule_based_models
from tests.attack.rule_based_models import ROBUST_MODEL

FAST_OPTIONS = ("--attack", "prefix", "--no-overstability")


class ConstantModel(rule_based_models.FirstWord):
    def compute_logits(self, words, fact_ids):
        return 0 * words[:, 0, 2:5] - 1


class RefusesPrefixes(rule_based_models.FirstWord):
    def tokenize(self, question):
        if not question.lower().startswith(("when", "where", "who")):
            raise InvalidInput("question is not understood")
        return super().tokenize(question)


class FailsOnEmptyQuestion(rule_based_models.RobustModel):
    def tokenize(self, question):
        assert question
        return super().tokenize(question)


def run_gate(run_audit, model, **arguments):
    before = run_audit("before", *FAST_OPTIONS, **arguments)
    return run_audit(
        "after",
        *FAST_OPTIONS,
        "--against",
        before.directory,
        model=f"{__name__}:{model}",
        **arguments,
    )


def test_constant_model_is_worse_without_gold_answers(run_audit, tmp_path):
    unlabeled = rule_based_models.write_jsonl(
        tmp_path / "ungraded.jsonl", rule_based_models.generate_records(30, gold=False)
    )
    after = run_gate(run_audit, "ConstantModel", data=unlabeled)
    assert (after.status, after.summary["comparison"]["verdict"]) == (1, "worse")


def test_refused_perturbations_do_not_improve_score(run_audit):
    after = run_gate(run_audit, "RefusesPrefixes")
    measure = after.summary["comparison"]["measures"]["prefix"]
    assert (measure["count"], measure["unanswered_after"], measure["after"]) == (0, 21, 0)
    assert (after.status, after.summary["comparison"]["verdict"]) == (3, "no verdict")


def test_refused_perturbation_does_not_count_as_unchanged(run_audit):
    attacks = run_audit("out", *FAST_OPTIONS, model=f"{__name__}:RefusesPrefixes").summary[
        "attacks"
    ]
    assert attacks["prefix"]["unchanged"] is None


def test_changed_answers_fail_gate_despite_equal_fingerprint(run_audit):
    after = run_gate(run_audit, "ConstantModel")
    manifest = after.directory.with_name("before") / "manifest.json"
    fingerprint = {"fingerprint": after.summary["fingerprint"]}
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | fingerprint))
    rerun = run_audit(
        "after", *FAST_OPTIONS, "--against", manifest.parent, model=f"{__name__}:ConstantModel"
    )
    assert rerun.status == 1


def test_audits_with_few_shared_questions_are_rejected(run_audit, tmp_path):
    other_data = rule_based_models.write_jsonl(
        tmp_path / "others.jsonl", list(rule_based_models.generate_records(58))[28:]
    )
    after = run_audit(
        "after",
        *FAST_OPTIONS,
        "--against",
        run_audit("before", *FAST_OPTIONS).directory,
        data=other_data,
    )
    assert after.status == 2
    assert "shares only" in after.summary["error"]


def test_error_on_empty_question_leaves_curve_point_unmeasured(run_audit):
    result = run_audit("out", "--attack", "prefix", model=f"{__name__}:FailsOnEmptyQuestion")
    assert (result.summary["original"], result.summary["refused"]) == (100, 0)
    assert (result.status, result.summary["overstability"]["curve"][0]["relative"]) == (0, None)
    assert result.summary["overstability"]["overstable_at"] is None


def test_gate_fails_only_for_worse_model(run_audit):
    robust_directory = run_audit("careful", *FAST_OPTIONS, model=ROBUST_MODEL).directory
    worse = run_audit("first-word", *FAST_OPTIONS, "--against", robust_directory)
    comparison = worse.summary["comparison"]
    assert (worse.status, comparison["verdict"], comparison["count"]) == (1, "worse", 30)
    verdicts = {name: measure["verdict"] for name, measure in comparison["measures"].items()}
    assert verdicts == {"original": "inconclusive", "prefix": "worse"}
    better = run_audit("careful", *FAST_OPTIONS, "--against", worse.directory, model=ROBUST_MODEL)
    assert (better.status, better.summary["comparison"]["verdict"]) == (0, "better")
    rerun = run_audit("again", *FAST_OPTIONS, "--seed", 1, "--against", worse.directory)
    assert (rerun.status, rerun.summary["comparison"]["verdict"]) == (0, "inconclusive")


def test_incompatible_reference_is_rejected_before_output_is_created(run_audit, tmp_path):
    reference = run_audit("earlier", *FAST_OPTIONS, "--limit", 2).directory
    other_rows = [row | {"question": "When else?"} for row in rule_based_models.generate_records(2)]
    for rows, against, message in [
        (other_rows, reference, "shares no question"),
        (
            rule_based_models.generate_records(2, gold=False),
            reference,
            "measures f1, not stability",
        ),
        (other_rows, tmp_path / "absent", "is not an audit"),
    ]:
        result = run_audit(
            "out",
            "--against",
            against,
            data=rule_based_models.write_jsonl(tmp_path / "b.jsonl", rows),
        )
        assert (result.status, result.directory.exists()) == (2, False)
        assert message in result.err
