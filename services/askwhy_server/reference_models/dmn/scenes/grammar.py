"""A stochastic grammar that converts a logical form to a question in CLEVR's vocabulary.

The order of the random draws determines the text that a seed generates, which is released.
"""

import random

from askwhy_server.reference_models.dmn.scenes.descriptions import (
    Description,
    Relations,
    choose_option,
)
from askwhy_server.reference_models.dmn.scenes.scene_graph import ATTRIBUTES
from askwhy_server.reference_models.dmn.scenes.templates import COMPARISONS, LogicalForm

SYNONYMS = {value: (value,) for values in ATTRIBUTES.values() for value in values} | {
    "large": ("large", "big"),
    "small": ("small", "tiny"),
    "rubber": ("rubber", "matte"),
    "metal": ("metal", "metallic", "shiny"),
    "cube": ("cube", "block"),
    "sphere": ("sphere", "ball"),
}
_PREPOSITIONS = {
    "left": ("left of", "to the left of", "on the left side of"),
    "right": ("right of", "to the right of", "on the right side of"),
    "behind": ("behind",),
    "front": ("in front of",),
}
_COMPARATIVES = {"less_than": ("fewer", "less"), "greater_than": ("more", "greater")}
_COUNT_PREFIXES = ("how many", "what number of")


class Grammar:
    def __init__(self, rng: random.Random) -> None:
        self._rng = rng

    def format_question(self, form: LogicalForm) -> str:
        """Return a randomly worded, capitalized question for `form`."""
        template, operands = form.template, form.operands
        if template.operation == "query":
            text = self._format_query(template.attribute, operands[0])
        elif template.operation == "equal":
            text = self._format_equality(template.attribute, *operands)
        elif template.operation == "union":
            text = self._format_union(*operands)
        elif template.operation in COMPARISONS:
            text = self._format_comparison(template.operation, *operands)
        else:
            text = self._format_count_or_exist(template.operation == "count", operands[0])
        return f"{text.capitalize()}?"

    def _choose_text(self, *options: str) -> str:
        return choose_option(self._rng, options)

    def _sample_optional(self, text: str, probability: float = 0.5) -> str:
        return text if self._rng.random() < probability else ""

    def _format_noun(self, description: Description) -> str:
        """Return, for example, "tiny red block", or "other red thing" for a shared attribute."""
        values, relations = description.values, description.relations
        words = [self._choose_text(*SYNONYMS[value]) for value in values]
        if not words or values[-1] not in ATTRIBUTES["shape"]:
            words.append(self._choose_text("thing", "object"))
        if relations and relations[0].name in ATTRIBUTES:
            return self._sample_optional("other ", 0.4 if values else 0.8) + " ".join(words)
        return " ".join(words)

    def _format_predicate(self, relations: Relations, pronoun: str = "") -> str:
        """Return the complement of "is": "left of the ball", or "the same size as the ball".

        A nonempty `pronoun` replaces the anchor's noun phrase.
        """
        prefix, predicates = self._sample_optional("both ") if len(relations) > 1 else "", []
        for name, anchor, _ in relations:
            anchor_text = pronoun or f"the {self._format_phrase(anchor)}"
            if name in _PREPOSITIONS:
                predicates.append(f"{self._choose_text(*_PREPOSITIONS[name])} {anchor_text}")
            else:
                made_of = self._sample_optional("made of ") if name == "material" else ""
                predicates.append(f"{made_of}the same {name} as {anchor_text}")
        return prefix + " and ".join(predicates)

    def _format_clause(self, relations: Relations, plural: bool, pronoun: str = "") -> str:
        """Return the relative clause that follows a noun, such as " that is left of the ball"."""
        if not relations:
            return ""
        that_is, that_has = (" that are ", " that have ") if plural else (" that is ", " that has ")
        predicate = self._format_predicate(relations, pronoun)
        if len(relations) > 1:
            return that_is + predicate
        if relations[0].name in _PREPOSITIONS:
            return self._choose_text(that_is, " ") + predicate
        if predicate.startswith("made"):
            return self._choose_text(that_is, that_is, " ") + predicate
        return self._choose_text(that_is, that_is, that_has, " of ") + predicate

    def _format_phrase(self, description: Description, plural: bool = False) -> str:
        noun = self._format_noun(description) + "s" * plural
        return noun + self._format_clause(description.relations, plural)

    def _format_introduction(self, description: Description, probability: float) -> str:
        """Return, with `probability`, a clause such as "there is a cube; ", and otherwise ""."""
        if self._rng.random() < probability:
            return f"there is {_add_indefinite_article(self._format_phrase(description))}; "
        return ""

    def _format_query(self, attribute: str, operand: Description) -> str:
        prefix = self._format_introduction(operand, 0.35 if operand.relations else 0.15)
        subject = "it" if prefix else f"the {self._format_phrase(operand)}"
        options = [f"what {attribute} is {subject}"]
        if prefix:
            options.append(f"what is its {attribute}")
        else:
            verb = self._choose_text("is", "has", "is made of" if attribute == "material" else "is")
            options.append(f"what is the {attribute} of {subject}")
            options.append(f"{subject} {verb} what {attribute}")
        if attribute == "size":
            options.append(f"how big is {subject}")
        if attribute == "material":
            options.append(f"what {self._sample_optional('material ', 0.2)}is {subject} made of")
        return prefix + self._choose_text(*options)

    def _format_count_or_exist(self, is_count: bool, operand: Description) -> str:
        relations, noun = operand.relations, self._format_noun(operand)
        is_spatial = len(relations) == 1 and relations[0].name in _PREPOSITIONS
        prefix = self._format_introduction(relations[0].anchor, 0.4) if is_spatial else ""
        pronoun = "it" if prefix else ""
        if is_count:
            head = f"{prefix}{self._choose_text(*_COUNT_PREFIXES)} {noun}s"
            if not relations:
                return f"{head} are {self._sample_optional('visible', 0.1) or 'there'}"
            predicate = self._format_predicate(relations, pronoun)
            if predicate.startswith("the same"):
                return f"{head} {self._choose_text('are', 'have', 'are there of')} {predicate}"
            return f"{head} are {self._sample_optional('there ', 0.1)}{predicate}"
        if not relations and self._rng.random() < 0.25:
            return f"are any {noun}s visible"
        if self._rng.random() < 0.5:
            return f"{prefix}are there any {noun}s{self._format_clause(relations, True, pronoun)}"
        noun = _add_indefinite_article(noun)
        if relations and not is_spatial and not operand.values:
            noun = self._choose_text(noun, "anything else", "any other thing")
        return f"{prefix}is there {noun}{self._format_clause(relations, False, pronoun)}"

    def _format_equality(self, attribute: str, left: Description, right: Description) -> str:
        same, second = f"the same {attribute}", f"the {self._format_phrase(right)}"
        made_of = "made of " if attribute == "material" else ""
        if prefix := self._format_introduction(left, 0.25):
            first, options = "it", [f"is its {attribute} the same as {second}"]
        else:
            first = f"the {self._format_phrase(left)}"
            options = [
                f"is the {attribute} of {first} the same as {second}",
                f"do {first} and {second} have {same}",
                f"are {first} and {second} {made_of}{same}",
            ]
        options.append(f"does {first} have {same} as {second}")
        options.append(f"is {first} {self._sample_optional(made_of)}{same} as {second}")
        return prefix + self._choose_text(*options)

    def _format_comparison(self, operation: str, left: Description, right: Description) -> str:
        first, second = self._format_phrase(left, True), self._format_phrase(right, True)
        if operation in _COMPARATIVES:
            determiner, adjective = _COMPARATIVES[operation]
            options = [f"are there {determiner} {first} than {second}"]
            comparison = f"{adjective} than"
        else:
            modifiers, comparison = ("the same", "an equal"), "the same as"
            options = [f"are there {words} number of {first} and {second}" for words in modifiers]
        options.append(f"is the number of {first} {comparison} the number of {second}")
        return self._choose_text(*options)

    def _format_union(self, left: Description, right: Description, domain: Description) -> str:
        head = f"{self._choose_text(*_COUNT_PREFIXES)} {self._format_noun(domain)}s"
        first = self._sample_optional("either ") + self._format_phrase(left, True)
        return f"{head} are {first} or {self._format_phrase(right, True)}"


def _add_indefinite_article(phrase: str) -> str:
    if phrase.startswith("other"):
        return f"an{phrase}"
    return f"{'an' if phrase.startswith('object') else 'a'} {phrase}"
