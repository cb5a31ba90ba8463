"""Part-of-speech-tagged tokens and the closed word classes of English."""

from collections.abc import Sequence
from dataclasses import dataclass

from askwhy_server.text.english.lexicon import parse_word_set

WH_WORDS = parse_word_set("what which who whom whose when where why how")
BE = parse_word_set("am is are was were be been being 's 're")
DO = parse_word_set("do does did")
HAVE = parse_word_set("has have had")
# The tokenizer splits "can't" and "won't" into "ca" or "wo", and "n't".
MODALS = parse_word_set("can ca could may might must shall should will wo would")
AUXILIARIES = (BE - {"be", "been", "being"}) | DO | HAVE | MODALS
_SUBORDINATORS = parse_word_set(
    "when while because if although though since whereas unless so where"
)
SMALL_NUMBERS = "two three four five six seven eight nine ten eleven twelve"
_NUMBER_WORDS = parse_word_set(f"one {SMALL_NUMBERS} fifteen twenty thirty forty fifty sixty")
INFINITIVE_VERBS = parse_word_set("want try attempt plan hope decide begin agree intend need wish")


@dataclass(frozen=True, slots=True)
class Token:
    """A word or punctuation character `text == question[start:end]`, with its Penn Treebank tag."""

    text: str
    start: int
    end: int
    tag: str

    @property
    def word(self) -> str:
        """`text` in lowercase, with ASCII apostrophes."""
        return self.text.lower().replace("’", "'")

    @property
    def is_noun(self) -> bool:
        """Whether the token is a common or proper noun."""
        return self.tag.startswith("NN")

    @property
    def is_proper_noun(self) -> bool:
        """Whether `tag` is NNP or NNPS."""
        return self.tag.startswith("NNP")

    @property
    def is_number(self) -> bool:
        """Whether the token starts with a digit or is a common spelled-out number."""
        return self.text[:1].isdecimal() or self.word in _NUMBER_WORDS

    @property
    def is_verb(self) -> bool:
        """Whether the token is a verb in any form, including modals."""
        return self.tag.startswith("VB") or self.tag == "MD"

    @property
    def is_finite(self) -> bool:
        """Whether the token is a finite (tensed) verb."""
        return self.tag in {"VBD", "VBP", "VBZ", "MD"}

    @property
    def is_auxiliary(self) -> bool:
        """Whether the token is a modal or a finite form of "be", "do" or "have"."""
        return self.word in AUXILIARIES

    @property
    def is_subordinator(self) -> bool:
        """Whether the token is a subordinating conjunction such as "because"."""
        return self.word in _SUBORDINATORS

    @property
    def is_preposition(self) -> bool:
        """Whether the token is a preposition. The infinitive marker "to" also counts."""
        return self.tag in {"IN", "TO"} and not self.is_subordinator

    @property
    def is_content(self) -> bool:
        """Whether the token is a noun, adjective, adverb, number or non-auxiliary verb."""
        is_open_class = self.tag.startswith(("NN", "JJ", "RB", "CD", "VB"))
        return is_open_class and self.word not in AUXILIARIES | BE

    @property
    def starts_phrase(self) -> bool:
        """Whether the token can be the first token of a noun phrase."""
        return self.tag.startswith(("NN", "JJ", "DT", "PRP", "CD", "EX", "``", "$"))

    @property
    def ends_phrase(self) -> bool:
        """Whether the token can be the last token of a noun phrase."""
        return self.is_noun or self.tag in {"PRP", "CD", "EX", "''", ")"}


Phrase = tuple[Token, ...]
BOUNDARY = Token("", 0, 0, "")
"""Sentinel for a position outside a phrase. It matches no word or tag."""


def get_token(tokens: Sequence[Token], index: int) -> Token:
    """Return `tokens[index]`, or `BOUNDARY` if `index` is negative or past the end."""
    return tokens[index] if 0 <= index < len(tokens) else BOUNDARY
