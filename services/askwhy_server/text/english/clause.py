"""Shallow parsing of a question into wh-phrase, auxiliary, subject and predicate."""

from dataclasses import dataclass

from askwhy_server.text.english.lexicon import parse_word_set
from askwhy_server.text.english.tagger import find_wh_index, tag_words
from askwhy_server.text.english.tokens import DO, HAVE, MODALS, Phrase, Token, get_token

_WH_ADVERBS = parse_word_set("when where why how")
_NAMING_VERBS = parse_word_set("called named known termed considered nicknamed titled located")
_ATTRIBUTES = parse_word_set("color colors colour colours shape size year date time nationality")
_ADJUNCT_MARKERS = parse_word_set("during after before than")
_RAISING_VERBS = parse_word_set("expected supposed trying said thought believed able going")
_RELATIVE_TAGS = parse_word_set("WDT WP WRB WP$")


@dataclass(frozen=True, slots=True)
class Clause:
    """A parsed question. In field order: "In 1900, | in | what city | did | Ada | build a mill?"

    `auxiliary` and `subject` are empty unless the question has subject-auxiliary inversion.
    Without inversion, the other fields are already in declarative word order.
    """

    prefix: Phrase
    preposition: Phrase
    wh_phrase: Phrase
    auxiliary: Phrase
    subject: Phrase
    predicate: Phrase


def parse_question(question: str) -> Clause | None:
    """Parse `question`. Return None if it has neither a wh-word nor a leading auxiliary."""
    tokens = tuple(tag_words(question))
    while tokens and tokens[-1].text in {"?", ".", "!", ":"}:
        tokens = tokens[:-1]
    if get_token(tokens, 0).is_auxiliary:
        return Clause((), (), (), *_split_inversion(tokens, needs_subject=True))
    if (wh_index := find_wh_index(tokens)) is None:
        return None
    start, end = wh_index, _find_wh_phrase_end(tokens, wh_index)
    while start > 0 and (tokens[start - 1].is_preposition or tokens[start - 1].word == "according"):
        start -= 1
    prefix, preposition = tokens[:start], tokens[start:wh_index]
    wh_phrase, remainder = tokens[wh_index:end], tokens[end:]
    if get_token(remainder, 0).is_auxiliary:
        is_quantity, wh_last = is_quantity_phrase(wh_phrase), wh_phrase[-1]
        is_adverbial = bool(preposition) or (wh_phrase[0].word in _WH_ADVERBS and not is_quantity)
        is_attribute = wh_last.word in _ATTRIBUTES and get_token(remainder, 1).starts_phrase
        needs_subject = is_adverbial or is_attribute or wh_last.tag in {"JJR", "RBR"}
        is_bare_wh = len(wh_phrase) == 1
        auxiliary, subject, predicate = _split_inversion(remainder, needs_subject, is_bare_wh)
        # "How many Swedes are Lutheran?" ends with a complement, not with an inverted subject.
        is_complement = is_quantity and wh_last.tag == "NNS" and len(remainder) == 2
        if subject and (predicate or not is_complement):
            return Clause(prefix, preposition, wh_phrase, auxiliary, subject, predicate)
    return Clause(prefix, preposition, wh_phrase, (), (), remainder)


def find_subject(question: str) -> Token | None:
    """Return the head of the first nominal subject: "sink" in "What color is the sink?".

    Return None if `question` has no subject, or only a bare wh-word as in "Who won?".
    """
    if (clause := parse_question(question)) is None:
        return None
    if get_token(clause.subject, 0).tag == "EX":
        return find_head(clause.predicate) or find_head(clause.wh_phrase)
    if clause.subject:
        return find_head(clause.subject) or clause.subject[0]
    is_in_situ = any(token.is_finite for token in clause.prefix)
    return find_head(clause.prefix if is_in_situ else clause.wh_phrase)


def find_head(phrase: Phrase) -> Token | None:
    """Return the head of the first noun phrase in `phrase`: "hat" in "the man's hat of felt"."""
    head = None
    for token in phrase:
        if token.is_noun or (token.tag == "PRP" and head is None):
            head = token
        elif head and token.tag not in {"POS", "JJ", "JJS", "CD"}:
            break
    return head


def is_quantity_phrase(wh_phrase: Phrase) -> bool:
    """Return whether `wh_phrase` starts with "how many" or "how much"."""
    return [token.word for token in wh_phrase[:2]] in (["how", "many"], ["how", "much"])


def _find_wh_phrase_end(tokens: Phrase, wh_index: int) -> int:
    """Return the exclusive end index: the finite verb, or the first adverb directly before it."""
    wh_word, indices = tokens[wh_index].word, range(wh_index + 1, len(tokens))
    end = next((index for index in indices if tokens[index].is_finite), None)
    if end is None:  # The wh-phrase is in situ: "She took how many books to Rome?"
        if wh_word in {"who", "whom", "when", "where", "why"}:
            return wh_index + 1
        prepositions = (index for index in indices if tokens[index].is_preposition)
        return next((index for index in prepositions if tokens[index].word != "of"), len(tokens))
    min_end = wh_index + 1 + (wh_word == "how")
    while end > min_end and _is_adverb(tokens[end - 1]) and not tokens[end].is_auxiliary:
        end -= 1
    return end


def _is_adverb(token: Token) -> bool:
    return token.tag in {"RB", "RBS"} or token.word in {"first", "last", "most", "best"}


def _split_inversion(
    tokens: Phrase, needs_subject: bool, is_bare_wh: bool = False
) -> tuple[Phrase, Phrase, Phrase]:
    """Split `tokens`, which start with an auxiliary, into `(auxiliary, subject, predicate)`.

    `subject` is empty without inversion, as in "(Who) has won the cup?". `needs_subject` means
    that the wh-phrase cannot be the subject, and `is_bare_wh` that it is a single word.
    """
    auxiliary_length = 2 if get_token(tokens, 1).word in {"n't", "not"} else 1
    auxiliary, remainder = tokens[:auxiliary_length], tokens[auxiliary_length:]
    takes_infinitive = auxiliary[0].word in DO | MODALS
    first, second = get_token(remainder, 0), get_token(remainder, 1)
    is_modifier = takes_infinitive and first.tag in {"VBN", "VBD"} and second.is_noun
    is_modifier |= needs_subject and first.tag in {"VBG", "VBN", "RB"}
    if not first.starts_phrase and not is_modifier:
        end = 0
    elif takes_infinitive:
        end = _find_verb(remainder, "VB")
        if not end and not any(token.tag in _RELATIVE_TAGS for token in remainder):
            # Accept the common grammatical error "did she went".
            end = _find_verb(remainder, "VBD") or _find_verb(remainder, "VBN")
    elif auxiliary[0].word in HAVE:
        end = _find_verb(remainder, "VBN")
    else:
        end = _find_copula_subject_end(remainder, needs_subject, is_bare_wh)
    while 1 < end < len(remainder) and _is_adverb(remainder[end - 1]):
        end -= 1
    return auxiliary, remainder[:end], remainder[end:]


def _find_verb(tokens: Phrase, tag: str) -> int:
    """Return the first index from 1 whose token has `tag` and does not follow "to", or else 0."""
    indices = (index for index in range(1, len(tokens)) if tokens[index].tag == tag)
    return next((index for index in indices if tokens[index - 1].tag != "TO"), 0)


def _find_copula_subject_end(tokens: Phrase, needs_subject: bool, is_bare_wh: bool) -> int:
    """Return the length of the subject that starts `tokens` after "be", or 0 if there is none."""
    first, second = tokens[0], get_token(tokens, 1)
    if first.tag in {"EX", "PRP"} or (first.word in {"this", "that"} and second.tag == "DT"):
        return 1
    relatives = (index for index, token in enumerate(tokens) if token.tag in _RELATIVE_TAGS)
    has_stranded = any(is_stranded(tokens, index) for index in range(next(relatives, len(tokens))))
    if predicate_start := _find_predicate_start(tokens, needs_subject or has_stranded, is_bare_wh):
        return predicate_start
    has_noun_phrase = any(token.ends_phrase or token.tag == "DT" for token in tokens)
    if not has_noun_phrase or (first.tag == "JJ" and second.is_preposition):
        return 0  # "Who was responsible for the fire?"
    if needs_subject or has_stranded:
        for index, token in enumerate(tokens[1:], 1):
            is_new_phrase = token.tag == "DT" and tokens[index - 1].ends_phrase
            is_idiom = has_stranded and token.word in {"part", "home"}
            if is_new_phrase or is_idiom or token.is_subordinator or token.word in _ADJUNCT_MARKERS:
                return index
        return len(tokens) - tokens[-1].is_preposition
    # An indefinite or adjectival phrase is a complement: "(Which ship was) a wreck?"
    is_complement = first.word in {"a", "an"} or first.tag == "JJ"
    return len(tokens) if is_bare_wh or not is_complement else 0


def _find_predicate_start(tokens: Phrase, needs_subject: bool, is_bare_wh: bool) -> int:
    """Return the index of the participle or adjective after the subject of "be", or else 0."""
    candidates: list[int] = []
    in_relative_clause = False
    for index, token in enumerate(tokens[1:], 1):
        previous, following = tokens[index - 1], get_token(tokens, index + 1)
        if token.is_subordinator and candidates:
            break
        in_relative_clause |= token.tag in _RELATIVE_TAGS
        is_last = index + 1 == len(tokens)
        follows_noun = previous.ends_phrase or _is_adverb(previous) or previous.tag == "DT"
        is_adjective = token.tag in {"JJ", "JJR"} and previous.tag != "DT"
        is_predicative = is_adjective and (is_last or following.is_preposition)
        if not follows_noun or not (token.tag in {"VBN", "VBG"} or is_predicative):
            continue
        if token.word in _NAMING_VERBS and not following.starts_phrase:
            return index
        if in_relative_clause:
            continue
        if following.tag == "TO" and (token.word in _RAISING_VERBS or tokens[-1].tag == "VB"):
            return index
        if needs_subject and is_last and token.tag == "VBN":
            return index
        if needs_subject or is_last or (not is_bare_wh and following.word != "by"):
            candidates.append(index)
    return min(candidates, key=lambda index: tokens[index].tag != "VBN", default=0)


def is_stranded(tokens: Phrase, index: int) -> bool:
    """Return whether `tokens[index]` is a stranded preposition: "for" in "known for in Rome"."""
    token, following = tokens[index], get_token(tokens, index + 1)
    if not token.is_preposition:
        return False
    if index + 1 == len(tokens):
        return token.word not in {"before", "since"}
    has_object = following.word in {"of", "about", "over", "around", "least"}
    if has_object or token.word in {"than", "about"}:
        return False
    if following.tag == "RB":
        return get_token(tokens, index + 2).text in {",", ""}
    is_break = following.word in {",", "according", "prior"}
    return following.is_preposition or following.is_subordinator or is_break
