"""Runs the stages of an audit: attribution, word ranking, phrase search and attacks."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib.metadata import version
from itertools import islice
from pathlib import Path

import numpy as np
from msgspec import structs

from askwhy.v1.attack_pb2 import AttackPlan, AttackReport, Phrase
from askwhy.v1.attribution_pb2 import Explanation
from askwhy.v1.types_pb2 import CONTEXT_KIND_DOCUMENTS
from askwhy_server.attack import perturbations, phrase_search
from askwhy_server.attack.overstability import choose_vocabulary_sizes
from askwhy_server.attack.perturbations.phrase_search import PHRASE_SEARCH
from askwhy_server.attack.phrase_templates import PhrasePosition
from askwhy_server.attack.scoring import CORRECT_THRESHOLD
from askwhy_server.attack.validation import MAX_RANKING_SIZE
from askwhy_server.attack.vocabulary import WordAccumulator
from askwhy_server.attribution.quadrature import uses_wide_rounds
from askwhy_server.audit.analyses.programs import get_operator_steps
from askwhy_server.audit.client import AuditClient
from askwhy_server.audit.progress import ProgressCallback, ProgressTracker
from askwhy_server.audit.question_runner import QuestionRunner
from askwhy_server.audit.questions import AuditQuestion, QuestionSplits
from askwhy_server.audit.remote_model import (
    EXPLANATION_REQUESTS,
    estimate_attack_requests,
    list_model_notes,
)
from askwhy_server.audit.run_directory import (
    KNOWN_ATTACKS_KEY,
    MANIFEST_FILENAME,
    REMOTE_KEY,
    SCORING_KEY,
    Record,
    RunDirectory,
)
from askwhy_server.audit.stages import Chunk, ChunkExecutor, ChunkProcessor, Shard, Stage
from askwhy_server.datasets import METRICS, Example
from askwhy_server.model_client.base import has_word_scores
from askwhy_server.model_client.retries import RetryPolicy

RANKING_STAGE, ATTACK_STAGE = "attribute-search", "attack"
_NOUN_COUNT = 10
# Attacks use only the order of a question's word scores, so a loose tolerance is sufficient.
_EVALUATION_TOLERANCE = 0.1
_EXPLANATION_COST, _ATTACK_COST = 30, 7
# The attacks that existed when manifests had no KNOWN_ATTACKS_KEY. Never extend this list.
_DEFAULT_KNOWN_ATTACKS = (
    *("prefix", "suffix", "phrase-search", "stop-words", "subject", "reduction"),
    *("addsent", "addsent-guided", "addsent-published"),
)


@dataclass(frozen=True)
class AuditOptions:
    """The options that affect an audit's records. The field names are manifest keys."""

    attacks: list[str]
    seed: int = 0
    phrase_position: PhrasePosition = "both"
    overstability: bool = True
    max_trials: int | None = None
    """The most trials of each retrieval attack on a question. None: all."""


def resolve_attack_names(
    requested_names: Sequence[str], splits: QuestionSplits, directory: RunDirectory
) -> list[str]:
    """Validate `requested_names` and return them in registry order.

    If none are requested, return every applicable attack, except those that did not exist when
    the audit in `directory` started.
    """
    has_variants = any(question.variants for question in splits.evaluation_split)
    attacks = perturbations.select_audit_attacks(requested_names, splits.kind, has_variants)
    names = {attack.name for attack in attacks}
    if not requested_names and directory.has_file(MANIFEST_FILENAME):
        manifest = directory.read_manifest()
        known_names = manifest.get(KNOWN_ATTACKS_KEY, _DEFAULT_KNOWN_ATTACKS)
        names &= {*known_names, *manifest.get("attacks", ())}
    return [name for name in perturbations.ATTACKS if name in names]


def accumulate_words(records: Iterable[Record]) -> WordAccumulator:
    """Accumulate the word attributions of `records`, and mark the nouns among the words."""
    words = WordAccumulator()
    for report in (record.report for record in records if not record.refusal):
        words.add(report.explanation, report.original >= CORRECT_THRESHOLD)
        words.mark_nouns(report.explanation)
    return words


class Audit:
    """Runs one shard of an audit, and stores its records in `directory`.

    `concurrency` is the number of questions in flight. Its default is 8 for a GPU, a remote model
    or a very small network. Otherwise it is 1: one question saturates a CPU, and its batches are
    deterministic.
    """

    def __init__(
        self,
        client: AuditClient,
        splits: QuestionSplits,
        options: AuditOptions,
        directory: RunDirectory,
        shard: Shard,
        on_progress: ProgressCallback | None = None,
        concurrency: int | None = None,
    ) -> None:
        self._model = client.describe(kind=splits.kind)
        attack_names = perturbations.add_unguided_attacks(options.attacks, self._model)
        has_words, is_remote = has_word_scores(self._model), self._model.remote
        self.notes = list_model_notes(self._model, options.overstability)
        overstability = options.overstability and has_words
        options = replace(options, attacks=attack_names, overstability=overstability)
        self.splits, self.options, self.directory = splits, options, directory
        if self._model.capabilities.generative:
            self.splits = structs.replace(splits, metric=splits.generative_metric)
        self._progress, self.retry_policy = ProgressTracker(on_progress), RetryPolicy(not is_remote)
        self._runner = QuestionRunner(client, self._model, self.splits, self.retry_policy)
        concurrency = concurrency or (
            8 if is_remote or uses_wide_rounds(self._model.round_width) else 1
        )
        self.executor = ChunkExecutor(directory, shard, concurrency)

        selection, evaluation = splits.selection_split, splits.evaluation_split
        has_phrase_search = has_words and PHRASE_SEARCH.name in options.attacks
        searched = selection[: phrase_search.MAX_QUESTIONS] if has_phrase_search else []
        boundary = math.ceil(len(searched) / 3)
        attack_cost = _ATTACK_COST * (len(options.attacks) + options.overstability)
        self.ranking_stage = Stage(RANKING_STAGE, "Ranking words", selection, _EXPLANATION_COST)
        self.search_stages = (
            Stage(
                "phrases-1", "Trying phrases", searched[:boundary], phrase_search.CANDIDATE_COUNT
            ),
            Stage(
                "phrases-2", "Narrowing phrases", searched[boundary:], phrase_search.SURVIVOR_COUNT
            ),
        )
        self._explain_stage = Stage("attribute-scored", "Attacking", evaluation, _EXPLANATION_COST)
        self.attack_stage = Stage(ATTACK_STAGE, "Attacking", evaluation, attack_cost)

    def initialize_run(self, data_name: str, data_digest: str) -> None:
        """Write the manifest, or check that the stored manifest describes this audit."""
        manifest = {
            "askwhy": version("askwhy"),
            "model": self._model.model,
            "fingerprint": self._model.fingerprint,
            "data": data_name,
            "data_hash": data_digest,
            "questions": self.splits.compute_digest(),
            "search": len(self.splits.selection_split),
            "metric": self.splits.metric_name,
            SCORING_KEY: self.splits.metric.identifier,
            KNOWN_ATTACKS_KEY: list(perturbations.ATTACKS),
        }
        if self._model.remote:
            manifest[REMOTE_KEY] = {"attribution_model": self._model.attribution_model.fingerprint}
        self.directory.initialize_run(manifest | asdict(self.options))

    def estimate_requests(self) -> int | None:
        """Return about how many requests this shard has yet to send. None for a local model."""
        if not self._model.remote:
            return None
        options, questions = self.options, self.attack_stage.questions
        attack_cost = estimate_attack_requests(
            questions, self._model, options.attacks, options.max_trials, options.overstability
        )
        costs = [
            *((stage, EXPLANATION_REQUESTS) for stage in (self.ranking_stage, self._explain_stage)),
            *((stage, stage.cost) for stage in self.search_stages),
            (self.attack_stage, attack_cost),
        ]
        return round(
            sum(self.executor.estimate_cost(stage) / stage.cost * cost for stage, cost in costs)
        )

    def run(self) -> AttackPlan:
        """Build the attack plan, attack this shard's questions with it, and return it."""
        self._estimate_remaining_cost()
        plan = self.build_plan()
        self._estimate_remaining_cost()
        explain_stage, attack_chunk = self._explain_stage, partial(self._attack_chunk, plan)
        self.executor.retry_unanswered(explain_stage, partial(self._explain_chunk, explain_stage))
        self.executor.retry_unanswered(self.attack_stage, attack_chunk)
        self.executor.run_shard(self.attack_stage, attack_chunk)
        return plan

    def build_plan(self) -> AttackPlan:
        """Choose the words and phrases to attack with, from the selection split only."""
        stage = self.ranking_stage
        self._complete_stage(stage, partial(self._explain_chunk, stage))
        words = accumulate_words(self.executor.read_records(stage))
        ignored, noticed = words.select_nouns(_NOUN_COUNT)
        plan = AttackPlan(ignored_nouns=ignored, noticed_nouns=noticed, test_attention=True)
        plan.max_trials = self.options.max_trials or 0
        # The attack service cannot know which answers a judge accepts.
        plan.skip_wrong_answers = self.splits.metric.identifier in METRICS
        if self.options.overstability:
            plan.ranking.extend(words.rank_words()[:MAX_RANKING_SIZE])
            plan.vocabulary_sizes.extend(choose_vocabulary_sizes(len(plan.ranking)))
        if PHRASE_SEARCH.name in self.options.attacks:
            plan.phrases.extend(self._search_phrases(words))
        return plan

    def read_reports(self) -> Iterator[tuple[Example, AttackReport]]:
        """Yield each example of the evaluation split that the model accepted, with its report."""
        records = self.executor.read_records(self.attack_stage)
        for question, record in zip(self.attack_stage.questions, records, strict=True):
            if not record.refusal:
                yield question.example, record.report

    def explain_default_programs(self) -> dict[Path | None, Explanation]:
        """Explain each table's default program, if the model selects operators.

        Call this after all shards have finished.
        """
        first_reports = islice(self.read_reports(), 1)
        if not any(get_operator_steps(report.explanation) for _, report in first_reports):
            return {}
        questions = {question.example.table: question for question in self.splits.questions}
        questions.pop(None, None)
        stage = Stage(
            "default-programs", "Default programs", [*questions.values()], _EXPLANATION_COST
        )
        self._progress.remaining = self.executor.estimate_cost(stage)
        self._complete_stage(stage, partial(self._explain_chunk, stage, default_program=True))
        records = zip(questions, self.executor.read_records(stage), strict=True)
        return {table: record.report.explanation for table, record in records if not record.refusal}

    def _complete_stage(self, stage: Stage, process_chunk: ChunkProcessor) -> None:
        """Compute every chunk of `stage`. New answers invalidate the stages that used its plan."""
        stages = [self.ranking_stage, *self.search_stages, self.attack_stage]
        dependent_stages = stages[stages.index(stage) + 1 :] if stage in stages else []
        self.executor.retry_unanswered(stage, process_chunk, dependent_stages)
        self.executor.run_stage(stage, process_chunk)

    def _estimate_remaining_cost(self) -> None:
        stages = self.ranking_stage, *self.search_stages, self._explain_stage, self.attack_stage
        self._progress.remaining = sum(map(self.executor.estimate_cost, stages))

    def _search_phrases(self, words: WordAccumulator) -> list[Phrase]:
        """Score all candidate phrases on a third of the questions, and the best on the rest."""
        records = self.executor.read_records(self.ranking_stage)
        explained = {record.key: record for record in islice(records, phrase_search.MAX_QUESTIONS)}

        def compute_losses(stage: Stage, phrases: Sequence[Phrase]) -> phrase_search.LossMatrix:
            def score_phrases(question: AuditQuestion) -> Record:
                if (record := explained[question.key]).report.original:
                    return self._attack_question(stage, question, record, plan)
                self._progress.record_work(stage.title, stage.cost)  # A score of 0 cannot decrease.
                return record

            plan = AttackPlan(phrases=phrases)
            self._complete_stage(stage, lambda chunk: list(map(score_phrases, chunk.questions)))
            reports = [record.report for record in self.executor.read_records(stage)]
            return phrase_search.compute_losses(reports, len(phrases))

        first_stage, second_stage = self.search_stages
        candidates = phrase_search.build_candidates(words, self.options.phrase_position)
        losses = compute_losses(first_stage, candidates)
        survivor_indices = phrase_search.select_survivors(losses)
        survivors = [candidates[index] for index in survivor_indices]
        losses = np.vstack([losses[:, survivor_indices], compute_losses(second_stage, survivors)])
        return [survivors[index] for index in phrase_search.select_best_subset(losses)]

    def _explain_chunk(
        self, stage: Stage, chunk: Chunk, default_program: bool = False
    ) -> list[Record]:
        is_approximate = stage is self._explain_stage or self.splits.kind == CONTEXT_KIND_DOCUMENTS
        tolerance, records = _EVALUATION_TOLERANCE if is_approximate else None, []
        for question in chunk.questions:
            records.append(self._runner.explain(question, tolerance, default_program))
            self._progress.record_work(stage.title, stage.cost)
        return records

    def _attack_chunk(self, plan: AttackPlan, chunk: Chunk) -> list[Record]:
        explain_chunk = self._explain_stage.get_chunk(chunk.index)
        if not self.directory.has_file(explain_chunk.filename):
            records = self._explain_chunk(self._explain_stage, explain_chunk)
            self.directory.write_chunk(explain_chunk.filename, records)
        pairs = zip(chunk.questions, self.executor.read_chunk(explain_chunk), strict=True)
        return [self._attack_question(self.attack_stage, *pair, plan) for pair in pairs]

    def _attack_question(
        self, stage: Stage, question: AuditQuestion, explained: Record, plan: AttackPlan
    ) -> Record:
        """Attack `question`, unless its record `explained` is a refusal."""
        record, is_search = explained, stage is not self.attack_stage
        if not explained.refusal:
            names = [PHRASE_SEARCH.name] if is_search else self.options.attacks
            explanation, seed = explained.report.explanation, self.options.seed
            record = self._runner.attack(question, explanation, plan, names, seed, is_search)
        self._progress.record_work(stage.title, stage.cost)
        return record
