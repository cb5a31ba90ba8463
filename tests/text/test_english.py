import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from askwhy_server.text.english import tag_words
from askwhy_server.text.english.clause import find_subject, parse_question
from askwhy_server.text.english.lexicon import get_lexicon_tag
from askwhy_server.text.english.statement import build_statement, format_sentence


@pytest.mark.parametrize(
    ("question", "word", "expected"),
    [
        ("What did the new bridge cost?", "cost", "VB"),
        ("What was the cost of the bridge?", "cost", "NN"),
        ("Where does the night train stop?", "train", "NN"),
        ("Where does the night train stop?", "stop", "VB"),
        ("Which firm plans the route?", "plans", "VBZ"),
        ("What color is the sink?", "sink", "NN"),
        ("When was the mill opened?", "opened", "VBN"),
        ("Who opened the mill?", "opened", "VBD"),
        ("What's Ada's job?", "Ada", "NNP"),
        ("What is the mill's name?", "'s", "POS"),
        ("What's on the plate?", "'s", "VBZ"),
        ("Who paid $1,250.50 for it?", "1,250.50", "CD"),
        ("WHO OPENED THE MILL?", "MILL", "NN"),
        ("Who sang “Kell” at the weavers' fair?", "'", "POS"),
        ("Who sang “Kell' there?", "'", "''"),
    ],
)
def test_tagger_disambiguates_words_by_context(question, word, expected):
    assert {token.text: token.tag for token in tag_words(question)}[word] == expected


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("What color is the sink?", "sink"),
        ("what color is the sink", "sink"),
        ("What color is a banana?", "banana"),
        ("What color is the man's hat?", "hat"),
        ("Is the dog asleep?", "dog"),
        ("Is this a kitchen?", "this"),
        ("Does the bus stop here?", "bus"),
        ("Is there a clock on the wall?", "clock"),
        ("What is the woman holding?", "woman"),
        ("What is he eating?", "he"),
        ("What sport are they playing?", "they"),
        ("How many zebras are there?", "zebras"),
        ("How many people are in the boat?", "people"),
        ("Where is the tennis racket?", "racket"),
        ("What room is this?", "this"),
        ("Which animal is larger?", "animal"),
        ("When was the old mill rebuilt?", "mill"),
        ("The river flows into what sea?", "river"),
        ("Who won?", None),
        ("What is on the table?", None),
        ("", None),
    ],
)
def test_find_subject_returns_head_of_first_nominal_subject(question, expected):
    subject = find_subject(question)
    assert (subject and subject.text) == expected


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("Who built the bridge?", "X built the bridge."),
        ("What did the miller buy in Leeds?", "The miller bought X in Leeds."),
        ("What does the ferry carry?", "The ferry carries X."),
        ("What do otters eat?", "Otters eat X."),
        ("What didn't the miller buy?", "The miller did not buy X."),
        ("What's the mill's name?", "The mill's name is X."),
        ("Who did Ada work for as a girl?", "Ada worked for X as a girl."),
        ("In what town was the mill built?", "The mill was built in X."),
        ("What was the mill later known as?", "The mill was later known as X."),
        ("How many prizes has Ada won?", "Ada has won X."),
        ("Who has won the cup?", "X has won the cup."),
        ("Who did Ada want to marry?", "Ada wanted to marry X."),
        ("What did Ada call her boat?", "Ada called her boat X."),
        ("What did Ada say was lost at sea?", "Ada said X was lost at sea."),
        ("After the flood, what did Ada build?", "After the flood, Ada built X."),
        ("The river flows into what sea?", "The river flows into X."),
        ("What is the name of the boat that sank?", "The name of the boat that sank is X."),
    ],
)
def test_build_statement_reverses_inversion_and_fills_gap(question, expected):
    statement = build_statement(parse_question(question), ["X"], is_adverbial=False)
    assert format_sentence(statement) == expected


@settings(derandomize=True, deadline=None)
@given(st.text())
def test_token_offsets_cover_all_non_whitespace_text(text):
    tokens = tag_words(text)
    assert all(text[token.start : token.end] == token.text for token in tokens)
    assert "".join(token.text for token in tokens) == "".join(text.split())
    assert find_subject(text) in [None, *tokens]


def test_lexicon_tags_match_textblob():
    from textblob.en import lexicon

    assert all(get_lexicon_tag(word) == tags.split("|")[0] for word, tags in lexicon.items())
    assert get_lexicon_tag(";;;") == ""


def test_lexicons_load_lazily_without_heavy_imports():
    code = (
        "import sys, askwhy_server.attack.distractor.generator;"
        "assert not {'textblob', 'lemminflect', 'torch'} & set(sys.modules);"
        "askwhy_server.text.english.tag_words('Who built it?');"
        "assert not {'nltk', 'scipy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
