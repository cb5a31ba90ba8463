"""Rule-based parsers from a question's text to a layout.

They return a valid layout of at most MAX_MODULES modules, in reverse Polish order, for any text.
"""

import re
from collections.abc import Sequence

from askwhy_server.reference_models.dmn.scenes.grammar import SYNONYMS
from askwhy_server.text.english import Token, tag_words
from askwhy_server.text.english.lexicon import parse_word_set

MAX_MODULES = 9

_ATTRIBUTE_WORDS = {word for words in SYNONYMS.values() for word in words} | {"grey"}
_ATTRIBUTE = "(?:size|colou?r|material|shape)"
_RELATION = re.compile(rf"\b(?:left|right|behind|front|same {_ATTRIBUTE} as)\b")
_INTRODUCTION = re.compile(r"there is (?:an?|another) (.*?) ; (.*)")
# For each comparison module: a pattern that captures its two operands.
_COMPARISON_PATTERNS = {
    "greater_than": r"(.*\b(?:more|greater)\b.*?) than (.*)",
    "less_than": r"(.*\b(?:fewer|less)\b.*?) than (.*)",
    "equal_to": r"(?:are|is) there \w+ (?:same|equal) number of (.*?) and (.*)"
    r"|is the number of (.*?) (?:the same as|equal to) (.*)",
    "compare": r"(?:is|are|do|does) (?!there\b|any)(.*?)"
    rf"(?: and (.*) same\b.*| same (?:{_ATTRIBUTE} )?as (.*))",
}

_NON_OBJECT_NOUNS = parse_word_set(
    "color colors colour colours kind kinds type types sort shape size material brand name number "
    "picture photo photograph image scene side"
)
_SPATIAL_PREPOSITIONS = parse_word_set(
    "on in at under above below behind beside near next over inside by around with"
)


def parse_layout(question: str, style: str) -> tuple[str, ...]:
    """Parse `question` with the rules for `style`, which is "clevr" or "vqa"."""
    return clevr_layout(question) if style == "clevr" else vqa_layout(question)


def clevr_layout(question: str) -> tuple[str, ...]:
    """Parse a CLEVR-style `question`. For CLEVR's own templates, this is the expert layout."""
    text = " ".join(re.findall(r"[a-z]+|;", question.lower()))
    # Resolve the pronoun: "there is a cube ; what is left of it" -> "what is left of the cube".
    if introduction := _INTRODUCTION.fullmatch(text):
        text = re.sub(r"\bits?\b", f"the {introduction[1]}", introduction[2], count=1)
    layouts = (_parse_clevr(text, max_hops) for max_hops in (3, 2, 1))
    return next(layout for layout in layouts if len(layout) <= MAX_MODULES)


def _parse_clevr(text: str, max_hops: int) -> tuple[str, ...]:
    """Parse the normalized `text`, with at most `max_hops` relations in each chain."""
    for module, pattern in _COMPARISON_PATTERNS.items():
        if match := re.match(pattern, text):
            operands = [group for group in match.groups() if group is not None]
            return (*_parse_chains(operands, max_hops), module)
    if re.search(r"\b(?:how many|number of)\b", text):
        root = "count"
    else:
        root = "exist" if re.match(r"(?:is|are|do|does)\b", text) else "describe"
    if union := re.fullmatch(r"(.*?\b(?:are|is)\b)(.*?) or (.*)", text):
        head, *operands = union.groups()
        return (*_parse_chains(operands, max_hops), "or", *_parse_filter(head), root)
    first, _, second = text.partition(" and ")
    if (relation := _RELATION.search(first)) and _RELATION.search(second):
        head, first = first[: relation.start()], first[relation.start() :]
        return (*_parse_chains([first, second], max_hops), "and", *_parse_filter(head), root)
    return (*_parse_chains([text], max_hops), root)


def _parse_chains(phrases: Sequence[str], max_hops: int) -> list[str]:
    """Parse each phrase from right to left: "the cube left of the ball" starts at the ball."""
    modules = []
    for phrase in phrases:
        modules.append("find")
        for segment in reversed(_RELATION.split(phrase, maxsplit=max_hops)[:-1]):
            modules += ["relocate", *_parse_filter(segment)]
    return modules


def _parse_filter(phrase: str) -> tuple[str, ...]:
    words = {word.removesuffix("s") for word in phrase.replace("how big", "").split()}
    return ("filter",) if words & _ATTRIBUTE_WORDS else ()


def vqa_layout(question: str) -> tuple[str, ...]:
    """Parse a free-form `question`. As in Hu et al. (2017), most layouts end in `describe`."""
    tokens = tag_words(question)
    words = [token.word for token in tokens]
    text = " ".join(words)
    mentions = _find_mentions(tokens)
    if len(mentions) > 1 and words[0] in ("is", "are", "do", "does"):
        if re.search(r"\b(?:more|fewer|less) (?:\w+ )*?\w*(?:s|people|men|children) than\b", text):
            return ("find", "find", "greater_than" if "more" in words else "less_than")
        if re.search(r"\b(?:same|equal) (?:number|amount)\b|\bas many\b", text):
            return ("find", "find", "equal_to")
        if re.search(r"\b(?:than|same|match|matches)\b", text):
            return ("find", "find", "compare")
    # "What is on the table?" mentions the table, but asks about an object in relation to it.
    has_relation = mentions and not _SPATIAL_PREPOSITIONS.isdisjoint(words[2 : mentions[0]])
    if has_relation and re.match(r"(?:what|who) (?:is|are|'s)\b", text):
        return ("find", "relocate", "describe")
    prefix: tuple[str, ...] = ("find",)
    if len(mentions) > 1:
        prefix = ("find", "find", "or" if "or" in words[mentions[0] : mentions[1]] else "and")
    if "how many" in text:
        return (*prefix, "count")
    if " or " not in text:  # With "or", the answer is one of the alternatives, not yes or no.
        if re.match(r"(?:is|are|was|were) there\b", text):
            return (*prefix, "exist")
        if re.match(r"(?:can|do) you see\b|(?:is|are) .* (?:visible|present)\b", text):
            return (*prefix, "is_present")
    return (*prefix, "describe")


def _find_mentions(tokens: Sequence[Token]) -> list[int]:
    """Return the start index of each object mention: a sequence of nouns, or a gerund."""
    indices, is_inside_mention = [], False
    for index, token in enumerate(tokens):
        is_gerund = token.tag == "VBG" and token.word != "doing"
        is_mention = (token.is_noun or is_gerund) and token.word not in _NON_OBJECT_NOUNS
        if is_mention and not (is_inside_mention and token.is_noun):
            indices.append(index)
        is_inside_mention = is_mention
    return indices
