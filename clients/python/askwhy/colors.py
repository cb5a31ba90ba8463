"""Maps attribution scores to colors: red is positive, blue is negative and gray is zero.

The color scale is that of Mudrakarta et al., "Did the Model Understand the Question?".
"""

from dataclasses import dataclass

from askwhy.v1.attribution_pb2 import Explanation, Step


@dataclass(frozen=True)
class ScoredToken:
    """A question word, or a marker label in square brackets, with its attribution score."""

    leading_text: str
    """The question text between the previous token and this one."""
    text: str
    score: float
    normalized_score: float
    """`score` divided by the maximum absolute score, in [-1, 1]."""
    share: float = 0.0
    """`score` divided by the sum of the absolute scores, in [-1, 1]."""

    @property
    def color(self) -> str:
        return get_color(self.normalized_score)


def get_color(normalized_score: float) -> str:
    """Return the "#rrggbb" color of `normalized_score`, which is in [-1, 1]."""
    magnitude = abs(normalized_score)
    high, low = round(127 + 128 * magnitude), round(128 - 64 * magnitude)
    red, blue = (high, low) if normalized_score >= 0 else (low, high)
    return f"#{red:02x}{low:02x}{blue:02x}"


def split_question(question: str, attribution: Explanation | Step) -> list[ScoredToken]:
    """Return the scored words of `question`, followed by the markers of `attribution`."""
    end_offsets = [0, *(word.end for word in attribution.words)]
    entries = [
        (question[previous_end : word.start], word.text, word.score)
        for previous_end, word in zip(end_offsets, attribution.words, strict=False)
    ]
    entries += [(" ", f"[{marker.label}]", marker.score) for marker in attribution.markers]
    max_magnitude = max((abs(score) for _, _, score in entries), default=0) or 1
    total = sum(abs(score) for _, _, score in entries) or 1
    return [
        ScoredToken(gap, text, score, score / max_magnitude, score / total)
        for gap, text, score in entries
    ]
