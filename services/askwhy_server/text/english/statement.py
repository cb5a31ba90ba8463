"""Conversion of a question to a declarative sentence in which an answer replaces the wh-phrase."""

from collections.abc import Sequence
from dataclasses import replace

from askwhy_server.text.english.clause import Clause, is_quantity_phrase, is_stranded
from askwhy_server.text.english.lexicon import inflect_lemma, parse_word_set
from askwhy_server.text.english.tokens import BE, DO, INFINITIVE_VERBS, Phrase, Token, get_token

Fragment = Token | str
"""A token of the question, which keeps its character offsets, or inserted text."""

_TENSE_TAGS = {"did": "VBD", "does": "VBZ"}
_CONTRACTIONS = {"'s": "is", "'re": "are", "n't": "not", "ca": "can", "wo": "will"}
_REPORTING_VERBS = parse_word_set("say think believe claim feel argue suggest estimate conclude")


def build_statement(clause: Clause, answer: list[Fragment], is_adverbial: bool) -> list[Fragment]:
    """Return `clause` in declarative word order, with `answer` instead of the wh-phrase.

    "When did it open?" with the answer "in 1901" gives "it opened in 1901". `is_adverbial` means
    that `answer` states a time, location, cause or manner and is not the object of the verb.
    """
    if not clause.subject:
        predicate = map(_expand_contraction, clause.predicate)
        return [*clause.prefix, *clause.preposition, *answer, *predicate]
    auxiliary, tokens = clause.auxiliary, list(clause.predicate)
    if len(auxiliary) == 1 and auxiliary[0].word in DO:
        if tense_tag := _TENSE_TAGS.get(auxiliary[0].word):
            _inflect_main_verbs(tokens, tense_tag)
        auxiliary = ()
    gap = _find_gap(clause, is_adverbial)
    verb_phrase = [*tokens[:gap], *clause.preposition, *answer, *tokens[gap:]]
    return [*clause.prefix, *clause.subject, *map(_expand_contraction, auxiliary), *verb_phrase]


def format_sentence(fragments: Sequence[Fragment]) -> str:
    """Detokenize `fragments`. Tokens that were adjacent in the question stay unspaced."""
    text, previous_end = "", None
    words = [fragment if isinstance(fragment, str) else fragment.text for fragment in fragments]
    for fragment, word, next_word in zip(fragments, words, [*words[1:], ""], strict=True):
        if word in {"a", "an"} or (word in {"A", "An"} and not text):
            word = _select_article(word, next_word)
        is_attached = word[0] in ",;)"
        if isinstance(fragment, Token):
            word = word.lower() if fragment.start == 0 and not fragment.is_proper_noun else word
            is_adjacent = fragment.start == previous_end and word != "not"
            is_attached |= is_adjacent or fragment.tag == "POS"
        text += word if is_attached else f" {word}"
        previous_end = fragment.end if isinstance(fragment, Token) else None
    text = text.replace(",,", ",").strip(" ,")
    return f"{text[:1].upper()}{text[1:].removesuffix('.')}."


def _select_article(article: str, next_word: str) -> str:
    """Return "a" or "an". Keep `article` if spelling does not decide it, as in "an hour"."""
    if not next_word[1:].islower() or next_word.lower().startswith(("uni", "us", "eu", "ho", "on")):
        return article
    return "an" if next_word[0].lower() in "aeiou" else "a"


def _expand_contraction(token: Token) -> Fragment:
    return token if token.tag == "POS" else _CONTRACTIONS.get(token.word, token)


def _inflect_main_verbs(predicate: list[Token], tag: str) -> None:
    """Inflect the main verb and a coordinated verb ("did rise and fall") to `tag`, in place."""
    verbs = [(index, token) for index, token in enumerate(predicate) if token.tag == "VB"]
    for index, verb in verbs:
        offset = index - verbs[0][0]
        if offset == 0 or (offset == 2 and predicate[index - 1].tag == "CC"):
            predicate[index] = replace(verb, text=inflect_lemma(verb.word, tag), tag=tag)


def _find_gap(clause: Clause, is_adverbial: bool) -> int:
    """Return the index in `clause.predicate` from which the wh-phrase was fronted."""
    predicate, wh_word = clause.predicate, clause.wh_phrase[0].word
    indices, first = range(len(predicate)), get_token(predicate, 0)
    # A trailing clause such as "when the war ended" stays after the answer.
    is_break = [token.is_subordinator or token.text == "," for token in predicate]
    end = next((index for index in indices[1:] if is_break[index]), len(predicate))
    verbs_end = _find_verb_chain_end(predicate)
    has_object = verbs_end > 0 and get_token(predicate, verbs_end).starts_phrase
    if clause.preposition:
        follows_verb = clause.preposition[-1].word in {"to", "of"} and not has_object
        return verbs_end if follows_verb and 0 < verbs_end < end else end
    gaps = [index + 1 for index in indices if is_stranded(predicate, index)]
    if gaps and (wh_word not in {"when", "why", "how"} or is_quantity_phrase(clause.wh_phrase)):
        return gaps[-1] if gaps[-1] == len(predicate) else gaps[0]
    if first.is_subordinator or first.word in {"during", "than"}:
        return 0
    if is_adverbial:
        return end
    if clause.auxiliary[0].word in BE and not any(token.is_verb for token in predicate[:3]):
        return 0
    if wh_word == "how" and first.word in {"take", "cost"}:
        return 2 if get_token(predicate, 1).ends_phrase else 1
    if not has_object or predicate[verbs_end - 1].word in {"do", "have", "get", "make"}:
        return verbs_end
    if predicate[verbs_end - 1].word in _REPORTING_VERBS:  # The gap is in the reported clause.
        for index in indices[verbs_end:]:
            if predicate[index].is_finite:
                return index + _find_verb_chain_end(predicate[index:])
    return end


def _find_verb_chain_end(predicate: Phrase) -> int:
    """Return the index after the first verb chain ("also tried to bring back"), or 0 if no verb."""
    end = next((index + 1 for index, token in enumerate(predicate) if token.is_verb), 0)
    while 0 < end < len(predicate):
        token = predicate[end]
        is_verb_part = token.tag in {"RP", "VB", "VBP", "VBN", "VBG"}
        if is_verb_part and token.word not in {"according", "regarding"}:
            end += 1
        elif token.tag in {"TO", "CC", "RB"} and get_token(predicate, end + 1).is_verb:
            is_purpose_clause = token.tag == "TO" and get_token(predicate, end + 2).starts_phrase
            if is_purpose_clause and predicate[end - 1].word not in INFINITIVE_VERBS:
                break
            end += 2
        else:
            break
    return end
