"""Rule-based part-of-speech tagging of questions.

Each word first gets its most frequent tag, which is then corrected from the adjacent tokens.
That mistags many verbs ("What did the plan cost?"), so a last pass finds the main verb.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from askwhy_server.text.english import lexicon
from askwhy_server.text.english.tokens import (
    AUXILIARIES,
    BE,
    BOUNDARY,
    DO,
    HAVE,
    INFINITIVE_VERBS,
    MODALS,
    WH_WORDS,
    Token,
    get_token,
)

_TOKEN_PATTERN = re.compile(
    r"""(?:[^\W\d_]\.){2,} | (?:Mr|Mrs|Dr|St|Jr|Mt|vs|[A-Zb-z])\.(?=\s+\w)
    | \w+(?=n['’]t\b) | n['’]t\b | (?<=\w)['’](?:s|re)\b
    | \w+(?:(?:[-–/&]|(?<=\d)[.,:](?=\d)|['’](?!s\b|re\b)|\.(?=\w))\w+)* | \S""",
    re.VERBOSE,
)
# These tags, in the Treebank's word/TAG notation, take precedence over the lexicon.
_TAGGED_WORDS = """when/WRB where/WRB why/WRB how/WRB what/WP who/WP whom/WP whose/WP$ which/WDT
    that/WDT up/RP down/RP out/RP off/RP back/RP away/RP apart/RP together/RP there/EX to/TO
    many/JJ much/JJ first/JJ last/JJ n't/RB not/RB do/VBP have/VBP 're/VBP
    $/$ £/$ €/$ %/NN “/`` ”/'' (/( )/)"""
_FIXED_TAGS = dict(entry.split("/") for entry in _TAGGED_WORDS.split())
_FIXED_TAGS |= dict.fromkeys(MODALS, "MD")
_SUFFIX_TAGS = {"ing": "VBG", "ed": "VBN", "ly": "RB", "ous": "JJ", "ic": "JJ", "s": "NNS"}
# The tag that a present-tense verb form has when it is used as a noun.
_VERB_TO_NOUN_TAG = {"VB": "NN", "VBP": "NN", "VBZ": "NNS"}
_MODIFIER_TAGS = {"DT", "PRP$", "POS", "WP$", "JJ", "JJS"}
_OBJECT_START_TAGS = {"DT", "PRP", "PRP$", "NNP"}
_DEMONSTRATIVES = {"this", "that", "these", "those"}
_ORDINALS = {"first", "last"}


def tag_words(question: str) -> list[Token]:
    """Split `question` into word and punctuation tokens, each with its Penn Treebank tag."""
    tokens: list[Token] = []
    is_uppercase, quote_depth = question.isupper(), 0
    for index, match in enumerate(_TOKEN_PATTERN.finditer(question)):
        text = match[0].lower() if is_uppercase else match[0]
        tag = _get_initial_tag(text, get_token(tokens, index - 1), in_quotes=quote_depth > 0)
        quote_depth += (tag == "``") - (tag == "''")
        tokens.append(Token(match[0], match.start(), match.end(), tag))
    for index in range(1, len(tokens)):
        tokens[index] = replace(tokens[index], tag=_get_contextual_tag(tokens, index))
    _tag_main_verb(tokens)
    return tokens


def find_wh_index(tokens: Sequence[Token]) -> int | None:
    """Return the index of the main clause's wh-word in `tokens`, or None if it has none.

    In "In the year when he died, who ruled?" this is the index of "who".
    """
    wh_indices = [index for index, token in enumerate(tokens) if token.word in WH_WORDS]

    def get_sort_key(index: int) -> tuple[bool, bool]:
        word = tokens[index].word
        is_inverted = get_token(tokens, index + 1).is_auxiliary
        is_relative = get_token(tokens, index - 1).is_noun and word not in {"what", "how"}
        return word in {"when", "where"} and not is_inverted, is_relative

    index = min(wh_indices, key=get_sort_key, default=None)
    if index is not None and tokens[index].word in {"when", "where"} and index + 1 < len(tokens):
        is_inverted = any(token.is_auxiliary for token in tokens[index : index + 3])
        if tokens[index + 1].starts_phrase or (index and not is_inverted):
            return None  # The wh-word starts a subordinate clause: "When it rains, is it shut?"
    return index


def _get_initial_tag(text: str, previous: Token, in_quotes: bool) -> str:
    word = text.lower().replace("’", "'")
    if word == "'s":
        return "VBZ" if previous.word in WH_WORDS | {"it", "there", "that"} else "POS"
    if word in {'"', "'"}:
        is_possessive = word == "'" and previous.word.endswith("s")
        return "''" if in_quotes else "POS" if is_possessive else "``"
    if text[0].isdecimal():
        return "JJ" if re.search(r"\d(st|nd|rd|th)\b|-[a-z]", word) else "CD"
    tag = _FIXED_TAGS.get(word) or lexicon.get_lexicon_tag(word)
    if text != text.lower() and word not in WH_WORDS:
        if previous is not BOUNDARY:
            return "PRP" if word == "i" and not previous.is_proper_noun else "NNP"
        capitalized_tag = lexicon.get_lexicon_tag(text) or "NNP"
        if (not tag or tag.startswith(("NN", "JJ"))) and capitalized_tag.startswith("NNP"):
            return "NNP"
    if tag:
        return "NN" if tag in {"FW", "NNP", "SYM", "UH"} and word.isalpha() else tag
    if not text[0].isalnum():
        return "SYM"
    if "-" in word:
        return "JJ"
    return next((_SUFFIX_TAGS[suffix] for suffix in _SUFFIX_TAGS if word.endswith(suffix)), "NN")


def _can_be_noun(token: Token) -> bool:
    return "NOUN" in lexicon.get_lemmas(token.word)


def _get_contextual_tag(tokens: Sequence[Token], index: int) -> str:
    """Correct the tag of `tokens[index]` from its neighbors. The left one is already corrected."""
    previous, token, following = tokens[index - 1], tokens[index], get_token(tokens, index + 1)
    if token.is_proper_noun:
        return token.tag
    has_modifier = previous.tag in _MODIFIER_TAGS and previous.word not in _DEMONSTRATIVES
    if token.word == "that" and (previous.is_preposition or previous.is_auxiliary):
        return "DT"
    if token.word in AUXILIARIES | BE:
        return "NN" if token.tag == "MD" and previous.word in {"the", "a", "free"} else token.tag
    if token.tag in {"VBN", "VBD", "VBG"} and has_modifier and previous.word not in _ORDINALS:
        if following.is_noun or following.tag == "JJ":
            return "JJ"
        return "NN" if token.tag == "VBG" else token.tag
    if token.tag in {"VB", "VBP", "VBZ", "RP"} and _can_be_noun(token):
        is_wh_head = previous.word in {"what", "which"} and following.word in AUXILIARIES | {"of"}
        if has_modifier or is_wh_head or previous.tag == "IN":
            return _VERB_TO_NOUN_TAG.get(token.tag, "NN")
    if token.word in _ORDINALS and previous.ends_phrase and following.is_verb:
        return "RB"
    if previous.tag == "TO" and "VB" in lexicon.get_verb_tags(token.word):
        is_verb = token.is_verb or following.tag in _OBJECT_START_TAGS
        return "VB" if is_verb or tokens[index - 2].word in INFINITIVE_VERBS else token.tag
    is_last = not following.starts_phrase and following.tag not in {"CC", ",", "VBG", "VBN", "RB"}
    if token.tag == "JJ" and has_modifier and is_last and _can_be_noun(token):
        return token.tag if token.word in {"first", "last", "most"} else "NN"
    return token.tag


def _tag_main_verb(tokens: list[Token]) -> None:
    """Retag the main verb of the question in place."""
    if get_token(tokens, 0).is_auxiliary:
        start = 0
    elif (wh_index := find_wh_index(tokens)) is not None:
        start = wh_index + 1
    else:
        return
    before_wh = get_token(tokens, start - 2)
    if start > 1 and (before_wh.tag == "VBN" or any(token.is_finite for token in tokens[:start])):
        is_fronted = any(token.tag == "," for token in tokens[max(start - 3, 0) : start])
        if not is_fronted and not any(token.is_auxiliary for token in tokens[start:]):
            return  # The main verb precedes the wh-word: "The river flows into what sea?"
    auxiliary_index = _find_auxiliary(tokens, start)
    if auxiliary_index is None:
        has_later_verb = any(lexicon.get_verb_tags(token.word) for token in tokens[start + 1 :])
        if start > 3 and before_wh.is_preposition and not has_later_verb:
            start = 1  # The wh-phrase ends the question, so search the tokens before it.
        _tag_likeliest_verb(tokens, start, is_finite=True)
    elif tokens[auxiliary_index].word not in DO | MODALS:
        _tag_participles(tokens, auxiliary_index + 1)
    elif get_token(tokens, auxiliary_index + 1).tag not in {"VB", "VBP"}:
        _tag_likeliest_verb(tokens, auxiliary_index + 2, is_finite=False)


def _find_auxiliary(tokens: Sequence[Token], start: int) -> int | None:
    """Return the index of the first auxiliary from `start`, or None if a main verb precedes it."""
    for index, token in enumerate(tokens[start:], start):
        if token.is_auxiliary and token.is_verb:
            return index
        has_object = get_token(tokens, index + 1).tag in _OBJECT_START_TAGS | {"TO"}
        if (token.is_finite or token.tag == "VBN") and (has_object or index == start):
            return None
    return None


def _tag_likeliest_verb(tokens: list[Token], start: int, is_finite: bool) -> None:
    """Tag the highest-scoring token from `start` as a finite verb, or else as an infinitive."""
    allowed_tags = ("VBD", "VBZ", "VB") if is_finite else ("VB",)
    candidates, penalty = [], 0.0
    for index, token in enumerate(tokens[start:], start):
        verb_tags = lexicon.get_verb_tags(token.word)
        tag = next((tag for tag in allowed_tags if tag in verb_tags), None)
        if tag and not token.is_proper_noun and not token.is_subordinator:
            candidates.append((_score_verb(tokens, index, tag, is_finite) - penalty, index, tag))
        # Penalize the distance from `start`, and tokens that begin an embedded clause.
        penalty += 1.5 if token.tag in {"WDT", "WP", "WRB", "MD"} else 0.15
        penalty += 3 if token.is_auxiliary and token.is_finite and candidates else 0
    if not candidates:
        return
    score, best_index, tag = max(candidates, key=lambda candidate: candidate[0])
    if score < -3:
        return
    tag = "VBP" if is_finite and tag == "VB" else tag
    tokens[best_index] = replace(tokens[best_index], tag=tag)
    for index in range(max(start - 1, 0), best_index):
        token = tokens[index]
        is_verb = token.tag in _VERB_TO_NOUN_TAG and not token.is_auxiliary
        if is_verb and _can_be_noun(token) and tokens[index - 1].tag not in {"TO", "WDT"}:
            tokens[index] = replace(token, tag=_VERB_TO_NOUN_TAG[token.tag])


def _score_verb(tokens: Sequence[Token], index: int, tag: str, is_finite: bool) -> float:
    """Return a heuristic score for `tokens[index]` being the main verb with Penn tag `tag`."""
    previous, token, following = tokens[index - 1], tokens[index], get_token(tokens, index + 1)
    score = 2.0 if token.is_verb else 0.0
    score += 0.0 if _can_be_noun(token) else 1.0
    precedes_noun = previous.tag in {"DT", "PRP$", "POS", "TO", "IN", "CC"}
    if precedes_noun and previous.word not in _DEMONSTRATIVES:
        score -= 6
    elif previous.tag.startswith("JJ") and previous.word not in _ORDINALS:
        score -= 1.5
    elif previous.tag in {"PRP", "RB", "NNS"} or previous.word == "who":
        score += 1.5
    if following.tag in {"DT", "PRP", "PRP$", "RP", "TO"}:
        score += 1.5
    elif following.word == "of" or following.tag in {"VB", "VBP", "POS"}:
        score -= 1.5
    elif following.tag == "NN" and not is_finite:
        score -= 0.5
    if is_finite:
        score -= 2.5 if tag == "VB" and previous.tag != "NNS" else 0
        score -= 2.5 if following.tag in {"VBD", "VBZ"} or following.word == "by" else 0
    return score


def _tag_participles(tokens: list[Token], start: int) -> None:
    """Retag the verbs after "be" or "have" as participles or nouns, up to the next clause."""
    for index, token in enumerate(tokens[start:], start):
        if token.tag in {"WDT", "WP", "WRB"}:
            return
        is_present = token.tag in _VERB_TO_NOUN_TAG and tokens[index - 1].tag not in {"TO", "MD"}
        if token.word in AUXILIARIES - HAVE or not (is_present or token.tag == "VBD"):
            continue
        if "VBN" in lexicon.get_verb_tags(token.word):
            tokens[index] = replace(token, tag="VBN")
        elif is_present and _can_be_noun(token) and token.word not in HAVE:
            tokens[index] = replace(token, tag=_VERB_TO_NOUN_TAG[token.tag])
