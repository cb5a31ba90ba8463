"""Word-level attribution statistics over many questions."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from askwhy.v1.attribution_pb2 import Explanation, Marker, Step, Word
from askwhy.v1.types_pb2 import CHOICE_KIND_COLUMN, CHOICE_KIND_OPERATOR
from askwhy_server.text.english import tag_words
from askwhy_server.text.english.lexicon import parse_word_set
from askwhy_server.text.language import is_english
from askwhy_server.text.segmentation import find_word_spans

SELECTION_VOTES = 2
_MIN_SCORE = 1e-6
_FUNCTION_WORDS = parse_word_set(
    """a about am an and any are as at be been being by can could did do does for from had has have
    he her here his how i if in into is it its many may me might much my of on or our shall she
    should so some than that the their them then there these they this those to us was we were what
    when where which who whom whose why will with would you your what's who's where's how's it's"""
)


def fold_case(text: str) -> str:
    """Return `text` in lowercase, with ASCII apostrophes."""
    return text.lower().replace("’", "'")


def is_word(text: str) -> bool:
    """Return whether `text` contains a letter or digit, as opposed to only punctuation."""
    return any(map(str.isalnum, text))


def is_content_word(text: str) -> bool:
    """Return whether `text` is a word other than an English function word or wh-word."""
    return is_word(text) and fold_case(text) not in _FUNCTION_WORDS


def split_words(question: str) -> list[Word]:
    """Return the words of `question` without punctuation, independent of any model's tokenizer."""
    spans = find_word_spans(question)
    words = (Word(text=question[start:end], start=start, end=end) for start, end in spans)
    return [word for word in words if is_word(word.text)]


def get_top_inputs(step: Step, count: int) -> list[Word | Marker]:
    """Return up to `count` words and markers of `step` with positive scores, highest first."""
    inputs: list[Word | Marker] = [*step.words, *step.markers]
    inputs.sort(key=lambda feature: -feature.score)
    return [feature for feature in inputs[:count] if feature.score > _MIN_SCORE]


def _select_top_words(explanation: Explanation, words: list[Word], is_correct: bool) -> list[Word]:
    """Return the words that receive a vote under paper A's rules.

    For a model that selects a program, these are the top inputs of each significant selection of
    a correct answer. For any other model, it is the element of `words` with the highest score.
    """
    kinds = CHOICE_KIND_OPERATOR, CHOICE_KIND_COLUMN
    if selections := [step for step in explanation.steps if step.kind in kinds]:
        steps = (step for step in selections if is_correct and step.significant)
        inputs = (feature for step in steps for feature in get_top_inputs(step, SELECTION_VOTES))
        return [word for word in inputs if isinstance(word, Word) and is_word(word.text)]
    if explanation.trust.same_as_baseline or not any(word.score for word in words):
        return []
    return [max(words, key=lambda word: word.score)]


@dataclass(slots=True)
class WordUsage:
    count: int = 0
    votes: int = 0
    """How often the word had an answer's highest score, or one of a selection's two highest."""
    share: float = 0.0
    """The word's fraction of each question's absolute scores, summed over questions."""
    is_noun: bool = False


class WordAccumulator:
    """Accumulates a `WordUsage` per case-folded word, starting with those of `explanations`."""

    def __init__(self, explanations: Iterable[Explanation] = ()) -> None:
        self.usage: defaultdict[str, WordUsage] = defaultdict(WordUsage)
        for explanation in explanations:
            self.add(explanation)

    def add(self, explanation: Explanation, is_correct: bool = True) -> None:
        """Count the words of `explanation`. Program selections vote only if `right` is true."""
        words = [word for word in explanation.words if is_word(word.text)]
        total_score = sum(abs(word.score) for word in words)
        for word in words:
            usage = self.usage[fold_case(word.text)]
            usage.count += 1
            usage.share += abs(word.score) / total_score if total_score else 0
        for word in _select_top_words(explanation, words, is_correct):
            self.usage[fold_case(word.text)].votes += 1

    def mark_nouns(self, explanation: Explanation) -> None:
        """Flag the common nouns of `explanation`. Unlike `add`, this loads the English tagger."""
        tokens = tag_words(explanation.question) if is_english(explanation.question) else ()
        noun_spans = {(token.start, token.end) for token in tokens if token.tag in {"NN", "NNS"}}
        for word in explanation.words:
            if (word.start, word.end) in noun_spans and is_content_word(word.text):
                self.usage[fold_case(word.text)].is_noun = True

    def rank_words(self) -> list[str]:
        """Return all words by descending votes, then descending share, then alphabetically."""
        usage = self.usage
        return sorted(usage, key=lambda word: (-usage[word].votes, -usage[word].share, word))

    def select_nouns(self, count: int) -> tuple[list[str], list[str]]:
        """Return up to `count` nouns with the lowest share, and as many with the highest."""
        nouns = [word for word, usage in self.usage.items() if usage.is_noun]
        nouns.sort(key=lambda word: (self.usage[word].share, word))
        count = min(count, len(nouns) // 2)
        return nouns[:count], nouns[::-1][:count]
