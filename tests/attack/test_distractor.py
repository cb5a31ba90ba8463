import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from askwhy.v1.attack_pb2 import AttackPlan
from askwhy.v1.attribution_pb2 import Explanation, Word
from askwhy.v1.types_pb2 import Context
from askwhy_server.attack.distractor.alterations import generate_alterations
from askwhy_server.attack.distractor.controls import generate_control_sentence
from askwhy_server.attack.distractor.fake_answers import generate_fake_answer
from askwhy_server.attack.distractor.generator import generate_distractors, select_distractor
from askwhy_server.attack.distractor.sampler import ReplacementSampler
from askwhy_server.attack.perturbations.addsent import ADDSENT, ADDSENT_GUIDED
from askwhy_server.attack.perturbations.base import AttackInput
from askwhy_server.text.english import tag_words
from askwhy_server.text.english.clause import parse_question

PASSAGE = "Ada Finch opened the largest mill in Norway in 1902. It employed 340 weavers."
QUESTION = "When did Ada Finch open the largest factory?"


def generate_by_span(question=QUESTION, answer="1902", passage=PASSAGE, seed=0):
    """Return the distractors keyed by the altered text of `question`."""
    distractors = generate_distractors(question, passage, [answer], random.Random(seed))
    return {question[distractor.start : distractor.end]: distractor for distractor in distractors}


def sample_replacements(question, answer):
    """Return the fake answer and the replacements by start offset that seed 0 generates."""
    clause = parse_question(question)
    sampler = ReplacementSampler([question, PASSAGE, answer], random.Random(0))
    fake_answer = generate_fake_answer(clause, [answer], sampler).text
    sampler.exclude_words(fake_answer)
    alterations = generate_alterations(clause, sampler)
    return fake_answer, {
        alteration.tokens[0].start: alteration.replacement for alteration in alterations
    }


def make_scored_words(**scores):
    return [
        Word(text=token.text, start=token.start, end=token.end, score=scores.get(token.text, 0))
        for token in tag_words(QUESTION)
    ]


def test_each_distractor_alters_one_word_or_name():
    distractors = generate_by_span()
    year, replacements = sample_replacements(QUESTION, "1902")
    name = replacements[distractors["Ada Finch"].start]
    assert {altered: distractor.sentence for altered, distractor in distractors.items()} == {
        "Ada Finch": f"{name} opened the largest factory in {year}.",
        "open": f"Ada Finch closed the largest factory in {year}.",
        "largest": f"Ada Finch opened the smallest factory in {year}.",
        "factory": f"Ada Finch opened the largest orchard in {year}.",
    }


@pytest.mark.parametrize(
    ("question", "answer", "pattern"),
    [
        ("Who hired Finch?", "Tom Reed", r"[A-Z]\w+ [A-Z]\w+ hired \w+\."),
        ("When did Finch sail?", "4 May 1902", r"\w+ sailed on [A-Z]\w+ \d+, 18\d\d\."),
        ("When did Finch sail?", "the 1920s", r"\w+ sailed in the 1[89]\d0s\."),
        ("What year did Finch sail?", "1902", r"\w+ sailed in the year 18\d\d\."),
        ("Where did Finch work?", "at home", r"\w+ worked in [A-Z]\w+\."),
        ("Where did Finch come from?", "Leeds", r"\w+ came from [A-Z]\w+\."),
        ("Why did Finch resign?", "ill health", r"\w+ resigned because of [a-z ]+\."),
        ("How many looms did Finch own?", "340", r"\w+ owned \d\d0 looms\."),
        ("How much did Finch owe?", "$2 million", r"\w+ owed \$\d+ (hundred|thousand|billion)\."),
        ("How old was Finch?", "41", r"\w+ was \d\d years old\."),
        ("How long did Finch rule?", "six years", r"\w+ ruled for [a-z]+ [a-z]+s\."),
        ("What percentage of looms did Finch own?", "40%", r"\w+ owned \d\d% of looms\."),
        ("What city did Finch visit?", "Leeds", r"\w+ visited the city of [A-Z]\w+\."),
        ("What type of loom did Finch own?", "cheap", r"\w+ owned the expensive type of loom\."),
        ("Whose loom did Finch borrow?", "Tom Reed", r"\w+ borrowed \w+ \w+'s loom\."),
    ],
)
def test_fake_answer_has_expected_type(question, answer, pattern):
    assert re.fullmatch(pattern, generate_by_span(question, answer)["Finch"].sentence)


@pytest.mark.parametrize(
    ("question", "modifier"),
    [
        ("Which French king hired Finch?", "French"),
        ("Who hired the engineer Ada Finch?", "engineer"),
        ("Who invented the loom in 1785?", "1785"),
        ("Although the war had begun, who hired Finch?", "war"),
        ("Who hired Finch, the oldest weaver?", "oldest"),
        ("Who named the two mills?", "two"),
        ("How many tons of wool did Finch own?", "tons"),
        ("Who lived in the Soho district?", "district"),
        ("Who hired the oldest weaver, Ada Finch?", "oldest"),
        ("Who told Finch that Finch had won?", "Finch"),
        ("What was Finch named after?", "after"),
    ],
)
def test_nonrestrictive_words_are_not_altered(question, modifier):
    assert modifier not in generate_by_span(question, "Tom Reed")


def test_replacement_in_passage_is_excluded():
    assert "open" not in generate_by_span(passage=f"{PASSAGE} She closed it in 1930.")


def test_article_agrees_with_replacement():
    distractors = generate_by_span("Who wanted a cheap loom?", "Tom Reed")
    assert distractors["cheap"].sentence.endswith(" wanted an expensive loom.")


@pytest.mark.parametrize(
    "question", ["Did Finch open a mill?", "Name a mill.", "Why?", "", "¿Qué?"]
)
def test_unalterable_question_has_no_distractors(question):
    assert generate_by_span(question) == {}


def test_generation_is_deterministic_per_seed():
    assert generate_by_span(seed=3) == generate_by_span(seed=3) != generate_by_span(seed=4)


def test_guided_selection_prefers_lowest_attribution():
    words = make_scored_words(Ada=0.15, Finch=0.15, open=0.2, largest=0.01, factory=0.4)
    distractors = generate_by_span()
    for span in ("largest", "open", "Ada Finch"):
        selected = select_distractor(list(distractors.values()), words, random.Random(0))
        assert selected == distractors.pop(span)


def test_unguided_selection_prefers_word_absent_from_passage():
    distractors = generate_by_span()
    for seed in range(5):
        assert (
            select_distractor(list(distractors.values()), (), random.Random(seed))
            == distractors["factory"]
        )


@pytest.mark.parametrize("attack", [ADDSENT, ADDSENT_GUIDED], ids=lambda attack: attack.name)
def test_addsent_pairs_one_distractor_with_one_control(attack):
    explanation = Explanation(question=QUESTION, words=make_scored_words())
    example = AttackInput(explanation, Context(passage=PASSAGE), ["1902"], AttackPlan())
    ((perturbation, control),) = attack.perturb(example)
    assert perturbation.context.passage == f"{PASSAGE} {perturbation.label}"
    assert control.context.passage == f"{PASSAGE} {control.label}"
    assert perturbation.label != control.label
    assert len(perturbation.label.split()) == len(control.label.split())


@given(st.integers(3, 80), st.randoms(use_true_random=True))
def test_control_has_exact_word_count(word_count, rng):
    assert len(generate_control_sentence(QUESTION, "word " * word_count, rng).split()) == word_count


@pytest.mark.parametrize("seed", range(10))
def test_control_matches_length_and_shares_no_content_word(seed):
    question = "When did the gardener of Ada Finch pause beside the largest pond?"
    sentence = next(iter(generate_by_span(question).values())).sentence
    rng = random.Random(seed)
    for _ in range(2):
        control = generate_control_sentence(question, sentence, rng)
        assert not re.search("gardener|paus|pond|largest|Finch", control)
        assert len(control.split()) == len(sentence.split())


WORDS = """what which who whose when where why how many much long did does is was has can n't 's the
    a of in to for , ? " ( Finch Norway the Cup II 1902 3rd ² first largest factory open opened
    closing called that there and not $ % type year"""


@settings(derandomize=True, deadline=None, max_examples=500)
@given(
    st.lists(st.sampled_from(WORDS.split()), max_size=10).map(" ".join) | st.text(),
    st.sampled_from(["1902", "340 weavers", "Norway", "Ada Finch", "May", "5–7%", ""]) | st.text(),
)
def test_distractors_contain_unused_fake_answer(question, answer):
    used_words = set(re.findall(r"\w+", f"{PASSAGE} {answer}".lower())) - {"a", "the", "of", "and"}
    for distractor in generate_by_span(question, answer).values():
        fake_answer, replacements = sample_replacements(question, answer)
        assert fake_answer.lower() in distractor.sentence.lower()
        assert replacements[distractor.start] != question[distractor.start : distractor.end]
        assert not used_words & set(fake_answer.lower().split())
