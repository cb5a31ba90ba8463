import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from askwhy.requests import make_context
from askwhy.v1.attack_pb2 import AttackPlan
from askwhy.v1.attribution_pb2 import Explanation, Word
from askwhy.v1.model_pb2 import Prediction
from askwhy.v1.types_pb2 import CONTEXT_KIND_TABLE, Context
from askwhy_server.attack import phrase_search
from askwhy_server.attack.overstability import choose_vocabulary_sizes
from askwhy_server.attack.perturbations import ATTACKS
from askwhy_server.attack.perturbations.base import AttackInput, Perturbation
from askwhy_server.attack.perturbations.published import omits_high_attribution_word
from askwhy_server.attack.phrase_templates import generate_phrases
from askwhy_server.attack.scoring import AttackScorer
from askwhy_server.attack.vocabulary import WordAccumulator
from askwhy_server.datasets import METRICS
from askwhy_server.text.segmentation import find_word_spans
from tests.tiny import PASSAGE


def make_explanation(question, **scores):
    words = [
        Word(
            text=question[start:end], start=start, end=end, score=scores.get(question[start:end], 0)
        )
        for start, end in find_word_spans(question)
    ]
    return Explanation(question=question, words=words)


def generate_perturbations(name, explanation, **plan):
    is_table = CONTEXT_KIND_TABLE in ATTACKS[name].kinds
    context = (
        make_context(table=b"Year\n1911\n1850\n1702\n") if is_table else Context(passage=PASSAGE)
    )
    example = AttackInput(explanation, context, ["1911"], AttackPlan(**plan))
    return [perturbation for perturbation, _ in ATTACKS[name].perturb(example)]


def score_answers(name, answers, original="Mara Voss", gold=("Mara Voss",), is_decisive=True):
    perturbation = Perturbation("", "", is_decisive=is_decisive)
    outcomes = [(perturbation, Prediction(answer=answer)) for answer in answers]
    return AttackScorer(METRICS["f1"], original, gold).score_attack(ATTACKS[name], outcomes, [])


def test_stop_word_removal_keeps_negations_and_names():
    (perturbation,) = generate_perturbations(
        "stop-words", make_explanation("Is there not a source of vitamin A?")
    )
    assert perturbation.question == "not source vitamin A?"
    assert generate_perturbations("stop-words", make_explanation("Who won?")) == []


def test_subject_is_replaced_by_ignored_noun_absent_from_question():
    perturbations = generate_perturbations(
        "subject", make_explanation("What color is the sink?"), ignored_nouns=["sinks", "fig"]
    )
    assert perturbations[0].question == "What color is the fig?"
    assert [perturbation.label for perturbation in perturbations] == ["fig", "thimble", "errand"]


def test_reduction_deletes_least_attributed_word_first():
    explanation = make_explanation(
        "Who built Kell bridge?", Who=0.5, built=0.1, Kell=-0.1, bridge=0.2
    )
    assert [
        (step.question, step.is_decisive)
        for step in generate_perturbations("reduction", explanation)
    ] == [
        ("Who built bridge?", False),
        ("Who bridge?", True),
        ("Who?", True),
    ]


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("Who designed the market?", ["Who the?"]),
        ("Who won?", ["Who?"]),
        ("refund policy", ["?"]),
        ("Who is it?", []),
        ("Was kostet der Pro-Tarif?", ["Pro-Tarif?"]),
    ],
)
def test_reduction_has_decisive_step_whenever_question_has_content(question, expected):
    explanation = make_explanation(question, market=0.5, won=0.5)
    steps = generate_perturbations("reduction", explanation)
    assert [step.question for step in steps if step.is_decisive] == expected


def test_guided_distractor_alters_ignored_word_not_most_negative():
    explanation = make_explanation("When did Voss see Kell?", see=0.5, Voss=-0.9, Kell=0.01)
    (perturbation,) = generate_perturbations("addsent-guided", explanation)
    assert "Voss" in perturbation.label and "Kell" not in perturbation.label


def test_addsent_skips_empty_document_list():
    explanation = make_explanation("When did Voss see Kell?")
    example = AttackInput(explanation, make_context(documents=[]), ["1911"], AttackPlan())
    assert ATTACKS["addsent"].perturb(example) == []


def test_row_order_keeps_conversation():
    context = make_context(table=b"Year\n1911\n1850\n", system="Be brief.")
    example = AttackInput(make_explanation("Which year?"), context, [], AttackPlan())
    pairs = ATTACKS["row-order"].perturb(example)
    assert {item.context.system for pair in pairs for item in pair} == {"Be brief."}


@pytest.mark.parametrize(("kept", "altered"), [("Voss", "Kell"), ("Kell", "Voss")])
def test_guided_distractor_keeps_highly_attributed_word(kept, altered):
    question = "When did Voss see Kell?"
    (perturbation,) = generate_perturbations(
        "addsent-guided", make_explanation(question, see=0.5, **{kept: 0.9})
    )
    assert kept in perturbation.label and altered not in perturbation.label
    assert (perturbation.question, perturbation.context.passage) == (
        question,
        f"{PASSAGE} {perturbation.label}",
    )


@given(
    st.text(st.sampled_from("Who is the 1?{}' é🌉\n"), min_size=1, max_size=30).filter(str.strip)
)
def test_perturbations_are_deterministic(question):
    for name in ATTACKS:
        assert generate_perturbations(name, make_explanation(question)) == generate_perturbations(
            name, make_explanation(question)
        )


def test_normalized_answer_match_is_not_a_success():
    result = score_answers("prefix", ["mara voss."])
    assert (result.score, result.broke, result.trials[0].changed) == (1, False, False)


def test_attack_score_is_minimum_of_trials_and_original():
    assert score_answers("prefix", ["Mara Voss", "Voss"]).score == pytest.approx(2 / 3)
    assert score_answers("prefix", ["Mara Voss"], original="Kell").score == 0


def test_sensitivity_attack_succeeds_on_unchanged_answer():
    assert score_answers("subject", ["Kell", "Mara Voss"]).broke
    assert not score_answers("subject", ["Kell"]).broke


def test_reduction_ignores_steps_after_first_change_and_intermediate_steps():
    assert not score_answers("reduction", ["Kell", "Mara Voss"]).broke
    assert not score_answers("reduction", ["Mara Voss"], is_decisive=False).broke


def test_form_changed_flags_only_answer_type_changes():
    result = score_answers("prefix", ["yes", "there are none"], original="no", gold=["no"])
    assert [(trial.broke, trial.form_changed) for trial in result.trials] == [
        (True, False),
        (True, True),
    ]


def test_ranking_orders_by_votes_and_baseline_answers_do_not_vote():
    baseline = make_explanation("What hat?", hat=1)
    baseline.trust.same_as_baseline = True
    voting = [
        make_explanation("What color?", color=0.6, What=0.4),
        make_explanation("Which color?", color=1),
    ]
    assert WordAccumulator([baseline, baseline, baseline, *voting]).rank_words() == [
        "color",
        "hat",
        "what",
        "which",
    ]


def test_vocabulary_sizes_range_from_zero_to_word_count():
    assert (choose_vocabulary_sizes(0), choose_vocabulary_sizes(3)) == ([0], [0, 1, 2, 3])


def test_generated_phrases_contain_their_word():
    for word in ("why", "color", "{x}"):
        phrases = generate_phrases(word, "prefix")
        assert phrases and all(word in phrase.text and not phrase.suffix for phrase in phrases)


def test_best_subset_prefers_complementary_phrases():
    losses = np.array([[1, 1, 0, 0], [1, 1, 0, 0], [0, 0, 1, 0]], float)
    assert phrase_search.select_best_subset(losses) == [0, 2, 1]


def test_detects_omitted_high_attribution_word():
    explanation = make_explanation("Who built the old bridges?", built=1, bridges=0.6, old=0.1)
    assert omits_high_attribution_word(explanation, "Ada built the old tower.")
    assert not omits_high_attribution_word(explanation, "Ada sold the new bridge.")
