import pytest
from hypothesis import given
from hypothesis import strategies as st

from askwhy.requests import make_context
from askwhy_server.context.kinds import parse_context

FRAGMENTS = [
    "Dr. Voss",
    " ",
    "\n",
    "\n\n",
    ". ",
    "? ",
    "。",
    "橋",
    "😀",
    "e\u0301",
    "3.5",
    '"',
    "Go",
]
TEXTS = st.lists(st.sampled_from(FRAGMENTS), min_size=1).map("".join).filter(str.strip)


@given(st.lists(TEXTS, max_size=4), st.randoms())
def test_deletion_keeps_exactly_the_other_sentences(texts, random):
    context = parse_context(make_context(documents=texts, system="Be brief."))
    sources = context.list_sources()
    assert "".join("".join(s.text for s in sources).split()) == "".join("".join(texts).split())
    deleted = {index for index in range(len(sources)) if random.random() < 0.5}
    message, remaining = context.delete_sources(sources, deleted)
    edited = parse_context(message)
    actual = [edited.format_text()[start:end] for start, end in edited.locate_sources(remaining)]
    assert actual == [source.text for index, source in enumerate(sources) if index not in deleted]
    assert "".join(edited.format_text().split()) == "".join("".join(actual).split())
    assert message.system == "Be brief."


@pytest.mark.parametrize(
    "sentences",
    [
        ["Dr. Voss paid $3.50 in the U.S. last year.", "It rained."],
        ["桥建于1911年。", "它跨越奥恩河。"],
        ["पुल पुराना है।", "नदी लंबी है।"],
        ["هل الجسر قديم؟", "نعم."],
    ],
)
def test_sentences_are_split_in_many_scripts(sentences):
    sources = parse_context(make_context(passage=" ".join(sentences))).list_sources()
    assert [source.text for source in sources] == sentences


def test_table_cells_cannot_start_another_cell_or_row():
    context = parse_context(make_context(table=b'Name,Note\nKell,"a|b\nc"\nOrn,d\n'))
    assert context.format_text() == "Name | Note\nKell | a\\|b\\nc\nOrn | d"
