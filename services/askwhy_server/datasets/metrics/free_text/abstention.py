"""Recognizes an answer that says "I don't know", or that the context does not say."""

import regex

from askwhy_server.datasets.metrics.free_text.terms import normalize_text

_NOT = r"(?:\bnot|n't|\bcannot|\bunable to|\bimpossible to)"
_ADVERB = r"(?: \w+ly)?"
_SOURCE = r"(?:text|context|passage|document|information|source|article|table)s?"
_ABSTENTION = regex.compile(
    "|".join(
        [
            rf"\b(?:i|we)(?:'m|'re)?(?: \w+){{0,2}} ?{_NOT}{_ADVERB}"
            r" (?:know|sure|certain|aware|able|say|tell|find|see|answer|determine|have|provide)\b",
            rf"\b(?:{_SOURCE}|it)\b[^.]{{0,40}}?{_NOT}{_ADVERB}"
            r" (?:say|state|mention|specify|indicate|tell|answer|explain)\b",
            rf"\b{_SOURCE}\b[^.]{{0,200}}?{_NOT}{_ADVERB} (?:provide|contain|include|give)\b",
            rf"{_NOT}{_ADVERB} (?:be )?(?:mentioned|stated|specified|determined|answered)\b",
            rf"{_NOT}{_ADVERB}(?: \w+){{0,2}} in the(?: \w+)? {_SOURCE}\b",
            rf"(?:\bno|{_NOT} enough|\binsufficient)(?: \w+)?"
            r" (?:information|mention|answer|idea)\b",
            r"^\W*(?:the answer is )?(?:unknown|n/a|not (?:sure|known|provided|given|found))\W*$",
            r"\bunanswerable\b|^\W*(?:don'?t|do not) know\b|\bi dont know\b",
            r"\bweiss (?:ich |es |das )*nicht\b|\bkeine (?:angabe|information|ahnung)",
            r"\bje ne sais pas\b|\bno lo se\b|^\W*no se\W*$|不知道|无法回答|わかりません",
        ]
    )
)
_GUESS = regex.compile(
    r"\b(?:probably|maybe|perhaps|likely|guess|think|believe|(?:might|could) be)\b"
)


def find_abstention(text: str) -> str | None:
    """Return the part of `text` before its first abstention, or None if it has none."""
    text = " ".join(normalize_text(text).split()).replace("ß", "ss")
    match = _ABSTENTION.search(text.lower())
    return text[: match.start()] if match else None


def has_guess(text: str) -> bool:
    """Return whether `text` goes on to guess, as in "I don't know, but probably Dublin"."""
    _, *continuation = regex.split(r"\b(?:but|however|though)\b", text.lower(), maxsplit=1)
    return any(map(_GUESS.search, continuation))
