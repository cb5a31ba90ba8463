"""Templates of content-free phrases that contain a given word.

A template refers only to the act of asking or answering, never to the context, so adding it to a
question does not change the correct answer.
"""

import re
from typing import Literal

from askwhy.v1.attack_pb2 import Phrase

PhrasePosition = Literal["prefix", "suffix", "both"]

# The braces list the words that can fill a template's slot.
_TEMPLATES = (
    "no matter how {many|often} times I ask",
    "never mind {why|how|when|where} I came to ask this",
    "never mind {who} wants to know",
    "{who|what|which} knows",
    "no matter {who} is asking",
    "{when} you have a moment",
    "I forget {when|where|why|how} this came up",
    "{why} not just say",
    "do not ask me {why|how}",
    "say {what} you think",
    "{is} it possible to say",
    "{is|was} there an answer to this",
    "{are|were} you able to say",
    "{does|did|can|could|would} anyone know",
    "{do|did|would} you happen to know",
    "{can|could|will|would} you say",
    "{has} anyone worked this out",
    "{have} you any idea",
    "no matter how {long} it takes you to answer",
    "no matter how {much} thought it takes",
    "no matter how {old|big|hard|far-fetched} the question is",
    "in any {number|kind|type|sort|order|form} of words",
    "in whatever {color|colour|kind|type|brand} of ink you like",
    "here is my question of the {year|day|month|week|century|decade|season}",
    "here is my {first|last|next|main|only|other|second} question",
    "whatever {time|day|year|date} you read this",
    "whatever {country|city|room|place|state} you are answering from",
    "whatever your {name|team|age|job} may be",
    "{before|after|while} you think it over",
    "in {more|fewer} words if you like",
    "at {most|least} have a guess",
    "all in all and in {total}",
    "if it is {not|no} too much trouble",
)
# Words that most models rely on. They supplement a ranking computed from few questions.
DEFAULT_WORDS = ("why", "many", "who", "when", "where", "how", "is", "what")
_SLOT_PATTERN = re.compile(r"\{(.*)\}")


def generate_phrases(word: str, position: PhrasePosition) -> list[Phrase]:
    """Return the phrases at `position` that contain `word`. The last template accepts any word."""
    texts = [
        template.replace(slot[0], word)
        for template in _TEMPLATES
        if (slot := _SLOT_PATTERN.search(template)) and word in slot[1].split("|")
    ]
    return [
        Phrase(text=text if is_suffix else f"{text},", suffix=is_suffix)
        for text in (*texts, f'however you spell "{word}"')
        for is_suffix in (False, True)
        if position in ("both", "suffix" if is_suffix else "prefix")
    ]
