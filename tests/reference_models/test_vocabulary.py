import unicodedata

from hypothesis import given
from hypothesis import strategies as st

from askwhy_server.datasets import METRICS
from askwhy_server.reference_models.vocabulary import (
    PAD_ID,
    AnswerClasses,
    Vocabulary,
    split_question,
)


@given(st.text())
def test_word_offsets_match_question_text(question):
    for text, start, end in split_question(question):
        substring = question[start:end].lower().replace("’", "'")
        assert text == unicodedata.normalize("NFC", substring) != "?"


def test_unknown_words_and_empty_questions_map_to_padding():
    vocabulary = Vocabulary.from_questions(["Isn't it red, then?", "It is RED?", "red"])
    assert vocabulary.words == ["red", "it", ",", "is", "isn't", "then"]
    assert vocabulary.tokenize("Isn’t Zoë red?") == [(5, 0, 5), (PAD_ID, 6, 9), (1, 10, 13)]
    assert vocabulary.encode(" ?").tolist() == [PAD_ID]
    assert Vocabulary.from_questions(["red it", "red it", "is"]).words == ["it", "red", "is"]


def test_composed_and_decomposed_accents_share_one_id():
    vocabulary = Vocabulary.from_questions(["Café?", "cafe\u0301"])
    assert vocabulary.words == ["café"]
    assert vocabulary.tokenize("CAFE\u0301 café") == [(1, 0, 5), (1, 6, 10)]


def test_answers_equal_under_metric_share_one_class():
    answers = ["two", "2", "2", "mug, pot", "pot, mug", "owl"]
    classes = AnswerClasses.from_answers(answers, METRICS["accuracy"], limit=2)
    assert classes.answers == ["2", "mug, pot"]
    assert [classes.find_index(answer) for answer in ("Two.", "the pot, mug", "owl")] == [
        0,
        1,
        None,
    ]
