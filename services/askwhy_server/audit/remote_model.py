"""What an audit of a remote model states: its limits, and its estimated number of requests."""

from collections.abc import Sequence
from statistics import fmean

from askwhy.errors import InvalidInput
from askwhy.v1.attack_pb2 import AttackPlan, Phrase
from askwhy.v1.attribution_pb2 import Explanation
from askwhy.v1.model_pb2 import DescribeResponse
from askwhy_server.attack import phrase_search
from askwhy_server.attack.perturbations import ATTACKS
from askwhy_server.attack.perturbations.base import AttackInput, Guidance
from askwhy_server.attack.vocabulary import split_words
from askwhy_server.attribution.regeneration import count_regenerations
from askwhy_server.audit.questions import AuditQuestion, join_context_text
from askwhy_server.context.kinds import compute_digest
from askwhy_server.model_client.base import has_word_scores

EXPLANATION_REQUESTS = 2
"""The question and the empty question."""
_SAMPLE_SIZE = 20


def estimate_attack_requests(
    questions: Sequence[AuditQuestion],
    model: DescribeResponse,
    attack_names: Sequence[str],
    max_trials: int | None,
    overstability: bool,
) -> float:
    """Return the mean number of requests for one of `questions`, after its first answer.

    It assumes that every attack applies, and that the context is attributed if an attack or the
    diagnosis of a wrong answer could need that.
    """
    phrases = [Phrase(text=f"phrase {index}") for index in range(phrase_search.SUBSET_SIZE)]

    def count_requests(question: AuditQuestion) -> int:
        example, context = question.example, question.example.load_context()
        # Without gold answers, a word of the context stands in for the model's answer.
        answers = example.answers or [max(join_context_text(example).split(), key=len, default="")]
        words = split_words(example.question) if has_word_scores(model) else []
        explanation = Explanation(question=example.question, answer=answers[0], words=words)
        plan = AttackPlan(phrases=phrases)
        attack_input = AttackInput(explanation, context, answers, plan, question.variants)
        inputs, attacks = set[tuple[str, str]](), [ATTACKS[name] for name in attack_names]
        for attack in attacks:
            is_guided = bool(words) or attack.guidance is not Guidance.WORDS
            if is_guided and attack.supports_language(attack_input):
                limit = max_trials if attack.is_retrieval_attack else None
                for pair in attack.perturb(attack_input)[:limit]:
                    inputs.update((p.question, compute_digest(p.context or context)) for p in pair)
        inputs.discard((example.question, compute_digest(context)))
        # A question loses about half of its words to the ranking, which lacks the rare ones.
        count = len(inputs) + (1 + len(words) // 2) * overstability
        if example.answers is not None or any(a.guidance is Guidance.SOURCES for a in attacks):
            count += 1 if has_word_scores(model) else count_regenerations(context)
        return count

    counts = []
    for question in questions[:: max(1, len(questions) // _SAMPLE_SIZE)]:
        try:
            counts.append(count_requests(question))
        except InvalidInput:  # The audit records it as refused.
            counts.append(0)
    return fmean(counts) if counts else 0


def list_model_notes(model: DescribeResponse, overstability: bool) -> list[str]:
    """Return what a reader of the report must know about the word scores of `model`."""
    if proxy := model.attribution_model.model:
        return [f"Attributions, and the edits that they guide, come from the proxy {proxy}."]
    if has_word_scores(model):
        return []
    omitted = "Word scores and the overstability test" if overstability else "Word scores"
    return [f"{omitted} are left out: a remote model needs --attribution-model for them."]
