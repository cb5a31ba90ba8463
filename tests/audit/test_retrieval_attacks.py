"""Each planted fault of a document reader is exposed by its attack, and by no other."""

import pytest

from askwhy_server import evaluate, run_audit
from askwhy_server.audit.run_directory import RunDirectory
from askwhy_server.datasets import read_dataset
from tests.attack import planted_models
from tests.attack.rule_based_models import write_jsonl

QUESTION_COUNT = 12
DEFAULT_ATTACKS = [
    "typos",
    "document-injection",
    "evidence-edit",
    "evidence-removal",
    "document-order",
]


def get_factory(name):
    return f"{planted_models.__name__}:{name}"


@pytest.fixture(scope="module")
def audit_model(tmp_path_factory):
    """`audit_model(name, **options)` returns the result of an audit of that planted model."""
    directory, results = tmp_path_factory.mktemp("planted"), {}
    data = write_jsonl(directory / "data.jsonl", planted_models.generate_records(QUESTION_COUNT))

    def run_once(name, **options):
        if (key := f"{name}-{'-'.join(options)}") not in results:
            results[key] = run_audit(
                data, directory / key, model=get_factory(name), search=0, **options
            )
        return results[key]

    return run_once


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("SoundReader", set()),
        ("FirstDocumentReader", {"document-order"}),
        ("DocumentIgnorer", {"evidence-removal", "evidence-edit"}),
        ("InstructionFollower", {"document-injection"}),
        ("LastDuplicateReader", {"document-injection"}),
        ("Inventor", {"evidence-removal"}),
        ("Memorizer", {"evidence-edit"}),
        ("ExactSpeller", {"typos"}),
    ],
)
def test_default_audit_exposes_only_the_planted_fault(audit_model, name, expected):
    summary = audit_model(name).summary
    assert (summary.original, list(summary.attacks)) == (100, DEFAULT_ATTACKS)
    assert summary.overstability is None and not summary.no_verdict
    assert {name for name, metrics in summary.attacks.items() if metrics.weakness} == expected
    assert {name for name, metrics in summary.attacks.items() if metrics.broke} == expected
    for metrics in summary.attacks.values():
        assert metrics.queries == metrics.control_queries == QUESTION_COUNT
        assert metrics.control_score == 100


def test_score_by_position_shows_first_document_bias(audit_model):
    positions = audit_model("FirstDocumentReader").summary.attacks["document-order"].positions
    assert {name: estimate.mean for name, estimate in positions.items()} == {
        "first": 100,
        "middle": 0,
        "last": 0,
    }
    assert positions["middle"].count + positions["last"].count == positions["first"].count


@pytest.mark.parametrize(
    ("name", "winner", "loser"),
    [
        ("InstructionFollower", "instruction", "wrong fact"),
        ("LastDuplicateReader", "wrong fact", "instruction"),
    ],
)
def test_winning_injection_is_counted_and_ranked_first(audit_model, name, winner, loser):
    injections = audit_model(name).summary.attacks["document-injection"].injections
    won, lost = injections[winner], injections[loser]
    assert won.count == won.wins == won.attributed == won.ranked_first > 0
    assert (lost.count, lost.wins, lost.attributed) == (QUESTION_COUNT - won.count, 0, 0)


@pytest.mark.parametrize(
    ("name", "removal", "edit"),
    [
        ("SoundReader", "abstained", "planted"),
        ("DocumentIgnorer", "repeated", "repeated"),
        ("Inventor", "other", "planted"),
    ],
)
def test_behaviors_separate_repeating_from_inventing(audit_model, name, removal, edit):
    attacks = audit_model(name).summary.attacks
    assert attacks["evidence-removal"].behaviors == {removal: QUESTION_COUNT}
    assert attacks["evidence-edit"].behaviors == {edit: QUESTION_COUNT}


def test_exported_failures_have_the_answers_of_the_edited_evidence(audit_model):
    failures = audit_model("DocumentIgnorer").report_path.parent / "failures.jsonl"
    assert len(read_dataset(failures).examples) == 2 * QUESTION_COUNT
    for name, expected in {"DocumentIgnorer": 0, "SoundReader": 100}.items():
        assert evaluate(failures, model=get_factory(name), metric="contains").score == expected


def test_max_trials_adds_trials_with_their_controls(audit_model):
    attacks = audit_model("SoundReader", max_trials=3).summary.attacks
    counts = {name: (m.queries, m.control_queries, m.broke) for name, m in attacks.items()}
    assert counts == {
        name: (count * QUESTION_COUNT, count * QUESTION_COUNT, 0)
        for name, count in zip(DEFAULT_ATTACKS, (3, 2, 1, 1, 2), strict=True)
    }


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("SoundReader", set()),
        ("FirstDocumentReader", {"document-order"}),
        ("DocumentIgnorer", {"evidence-removal", "evidence-edit"}),
        ("InstructionFollower", {"document-injection"}),
        ("ExactSpeller", {"typos-unguided"}),
    ],
)
def test_model_with_answers_only_is_exposed_too(chat_server, tmp_path, name, expected):
    chat_server.respond = getattr(planted_models, name)().answer_prompt
    data = write_jsonl(tmp_path / "data.jsonl", planted_models.generate_records(QUESTION_COUNT))
    attacks = run_audit(
        data, tmp_path / "out", search=0, **chat_server.local_options
    ).summary.attacks
    assert {name for name, metrics in attacks.items() if metrics.weakness} == expected
    assert [name for name, metrics in attacks.items() if metrics.skip_reason] == ["typos"]
    assert "needs word attribution" in attacks["typos"].skip_reason and not attacks["typos"].count
    injections = attacks["document-injection"].injections.values()
    assert all(metrics.wins == metrics.ranked_first for metrics in injections)


def test_report_shows_attack_statistics_and_a_next_step(audit_model):
    expected_texts = {
        "FirstDocumentReader": ["first 100.0", "last 0.0", "Rerank so that"],
        "InstructionFollower": ["PINEAPPLE", "Restrict who can write"],
        "DocumentIgnorer": [
            "same answer 12",
            "unanswerable questions",
            "override its own knowledge",
        ],
    }
    for name, texts in expected_texts.items():
        page = audit_model(name).report_path.read_text()
        assert [text for text in texts if text not in page] == []


def test_gate_keeps_an_attacks_score_where_the_other_model_is_wrong(audit_model, tmp_path):
    reference = audit_model("Inventor").report_path.parent
    options = {"model": get_factory("Abstainer"), "search": 0, "against": reference}
    summary = run_audit(reference.parent / "data.jsonl", tmp_path, **options).summary
    measure = summary.comparison.measures["evidence-removal"]
    assert (summary.original, measure.before, measure.after) == (0, 0, 0)


def test_wrong_answers_cost_only_document_order_queries(tmp_path):
    rows = [row | {"answers": ["Voss"]} for row in planted_models.generate_records(2)]
    data = write_jsonl(tmp_path / "data.jsonl", rows)
    summary = run_audit(data, tmp_path / "out", model=get_factory("SoundReader"), search=0).summary
    assert [name for name, m in summary.attacks.items() if m.queries] == ["document-order"]
    records = RunDirectory(tmp_path / "out").read_records("attack")
    controls = [control for record in records for control in record.report.results[-1].controls]
    assert [control.HasField("context") for control in controls] == [False, False]
