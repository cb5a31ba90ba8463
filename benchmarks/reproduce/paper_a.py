"""Builds the table rows that compare audits with "Did the Model Understand the Question?"."""

from collections.abc import Collection, Iterable
from functools import partial

from askwhy.v1.types_pb2 import CONTEXT_KIND_IMAGE, CONTEXT_KIND_PASSAGE, CONTEXT_KIND_TABLE
from askwhy_server.reporting.formatting import format_count
from benchmarks.reproduce import published, studies, verdicts
from benchmarks.reproduce.estimates import (
    MetricEstimate,
    compute_wilson_interval,
    estimate_difference,
)
from benchmarks.reproduce.records import AttackScores, StepRecord
from benchmarks.reproduce.results import Results, TableRow, format_difference, format_estimate
from benchmarks.reproduce.studies import STUDIES, PublishedAttack

TABLE_MODEL = "neural-programmer-audit"
CONTEXT_KINDS = {
    TABLE_MODEL: CONTEXT_KIND_TABLE,
    "show-ask-attend": CONTEXT_KIND_IMAGE,
    "blip": CONTEXT_KIND_IMAGE,
    "qanet-audit": CONTEXT_KIND_PASSAGE,
    "distilbert": CONTEXT_KIND_PASSAGE,
    "roberta": CONTEXT_KIND_PASSAGE,
}


def _build_score_row(
    results: Results,
    model: str,
    name: str,
    published_score: float,
    measured: MetricEstimate | None,
    step_name: str = "",
) -> TableRow:
    def classify_estimate(estimate: MetricEstimate) -> str:
        return verdicts.classify_score(published_score, estimate.bounds)

    cell = f"{published_score:.1f}"
    return results.build_finding_row(model, name, cell, measured, classify_estimate, step_name)


def build_accuracy_rows(results: Results, model: str, name: str, step_name: str) -> list[TableRow]:
    published_score = STUDIES[CONTEXT_KINDS[model]].original_score
    measured = results[step_name].metrics.get("score")
    return [_build_score_row(results, model, name, published_score, measured, step_name)]


def build_image_rows(results: Results, model: str) -> list[TableRow]:
    metrics, published_score = results[model].metrics, STUDIES[CONTEXT_KIND_IMAGE].original_score
    accuracy = metrics.get("image") or metrics.get("audited")
    build_row, rate = partial(_build_score_row, results, model), studies.SUBJECT_UNCHANGED_RATE
    return [
        results.build_finding_row(
            model, "Accuracy", f"{published_score}", accuracy, lambda _: verdicts.NOT_COMPARABLE
        ),
        *build_overstability_rows(results, model),
        build_row(
            "Right answers that survive a new subject", rate, metrics.get("subject of right")
        ),
        build_row("All answers that survive a new subject", rate, metrics.get("subject of all")),
    ]


def estimate_relative_score(record: StepRecord, score: float) -> MetricEstimate:
    """Return `score` as a percentage of the original score, which the interval treats as exact."""
    attack = next(iter(record.attacks.values()))
    scores = score, *compute_wilson_interval(score, attack.count)
    percent, low, high = (100 * value / attack.original for value in scores)
    return MetricEstimate(percent, attack.count, (low, high))


def build_overstability_rows(results: Results, model: str) -> list[TableRow]:
    record, kind = results[model], CONTEXT_KINDS[model]
    size = published.HALF_ACCURACY_VOCABULARY_SIZES[kind]
    published_score = published.EMPTY_QUESTION_SCORES.get(kind) or STUDIES[kind].curve[0]
    estimates = _estimate_curve_score(record, 0), _estimate_curve_score(record, size)
    variants = {"": estimates}
    if kind == CONTEXT_KIND_TABLE:
        matched_size = max(candidate for candidate in STUDIES[kind].curve if candidate <= size)
        matched = _estimate_matched_score(record, 0), _estimate_matched_score(record, matched_size)
        variants = {", without matches": estimates, ", with matches": matched}

    def classify_estimate(estimate: MetricEstimate) -> str:
        return verdicts.classify_overstability(estimate.bounds, record.search_count)

    rows = []
    for suffix, (empty_score, small_score) in variants.items():
        name = f"Score kept by an empty question{suffix}"
        rows.append(_build_score_row(results, model, name, published_score, empty_score))
        name = f"Score kept by {'at most ' * (size > 1)}{format_count(size, 'word')}{suffix}"
        rows.append(
            results.build_finding_row(model, name, "over 50", small_score, classify_estimate)
        )
    return rows


def _estimate_curve_score(record: StepRecord, vocabulary_size: int) -> MetricEstimate | None:
    if not record.overstability:
        return None
    return estimate_relative_score(record, record.overstability.find_point(vocabulary_size).score)


def _estimate_matched_score(record: StepRecord, vocabulary_size: int) -> MetricEstimate | None:
    """Return the relative score when questions also keep their table matches and numbers."""
    estimate = record.metrics.get(f"curve with matches kept, {vocabulary_size} words")
    return estimate and estimate_relative_score(record, estimate.value)


def _format_optional(estimate: MetricEstimate | None) -> str:
    return format_estimate(estimate) if estimate else verdicts.NOT_RUN


def build_curve_rows(results: Results) -> list[TableRow]:
    """Build a row for each published vocabulary size except 0, which has a finding's row."""
    record, rows = results[TABLE_MODEL], []
    for size, published_score in [*STUDIES[CONTEXT_KIND_TABLE].curve.items()][1:]:
        unmatched_cell = _format_optional(_estimate_curve_score(record, size))
        if record.overstability and (point := record.overstability.find_point(size)).words != size:
            unmatched_cell += f", at {point.words}"
        rows.append(
            {
                "Words": str(size),
                "Score kept in the paper's notebook": f"{published_score}",
                "Here, without matches": unmatched_cell,
                "With matches": _format_optional(_estimate_matched_score(record, size)),
            }
        )
    return rows


def build_default_operator_row(results: Results) -> TableRow:
    metrics = results[TABLE_MODEL].metrics
    return {
        f"Step {number}": _format_optional(metrics.get(f"default operators, step {number}"))
        for number in range(1, 5)
    }


def format_top_words(results: Results, model: str) -> str:
    published_words = published.TOP_WORDS[CONTEXT_KINDS[model]].split()
    if overstability := results[model].overstability:
        measured = _highlight_shared_words(overstability.ranking, published_words)
    else:
        measured = results.format_not_run(model)
    return f"The paper's top words: {', '.join(published_words)}. Here: {measured}."


def _highlight_shared_words(words: Iterable[str], published_words: Collection[str]) -> str:
    return ", ".join(f"**{word}**" if word in published_words else word for word in words)


def format_attack_cells(scores: AttackScores, score_header: str = "Here") -> TableRow:
    gap = MetricEstimate(scores.control - scores.score, scores.count, scores.gap)
    return {
        score_header: f"{scores.original:.1f} to {scores.score:.1f}",
        "Control": f"{scores.control:.1f}",
        "Beyond control": format_difference(gap),
        "Share lost": format_estimate(verdicts.estimate_relative_drop(scores)),
    }


def build_attack_rows(results: Results, model: str) -> list[TableRow]:
    study = STUDIES[CONTEXT_KINDS[model]]

    def build_row(attack: PublishedAttack) -> TableRow:
        measured = results[model].paper_attacks.get(attack.name)
        original, control = study.original_score, attack.control_score
        verdict = results.format_not_run(model)
        if measured:
            verdict = verdicts.classify_attack(original, attack.score, control, measured)
        if attack in study.attacks:
            verdict = results.record_verdict(model, attack.name, verdict)
        cells = format_attack_cells(measured or AttackScores(1, 0, 0, 0, (0, 0)))
        sample_size = f" ({measured.count:,})" if measured and attack.edited_only else ""
        return {
            "Attack": attack.name + sample_size,
            "Paper": f"{attack.score:.1f}" + (f", control {control}" if control else ""),
            "Its share lost": f"{100 * (1 - attack.score / original):.1f}",
            **(cells if measured else dict.fromkeys(cells, "")),
            "Verdict": verdict,
        }

    return [*map(build_row, study.attacks), *map(build_row, study.phrases)]


def build_control_rows(results: Results, model: str) -> list[TableRow]:
    metrics, placeholder = results[model].metrics, results.format_not_run(model)
    if not results[model].failure_reason:
        placeholder = f"{verdicts.NOT_RUN}: our suffixes have other controls"
    return [
        {
            "Control": phrase,
            "Paper": f"{published_score:.1f}",
            "Here": format_estimate(metrics[phrase]) if phrase in metrics else placeholder,
        }
        for phrase, published_score in published.CONTROL_PHRASES[CONTEXT_KINDS[model]].items()
    ]


def build_sentence_rows(results: Results, model: str) -> list[TableRow]:
    metrics = results[model].metrics
    lacking, others = metrics.get("lacking failed"), metrics.get("others failed")
    published_gap = studies.LACKING_FAILURE_RATE - studies.OTHER_FAILURE_RATE
    scores = [
        ("Published sentences that fool it", studies.SENTENCE_SUCCESS_RATE, metrics.get("fooled")),
        ("Failures among those without a key word", studies.LACKING_FAILURE_RATE, lacking),
        ("Failures among the others", studies.OTHER_FAILURE_RATE, others),
    ]
    build_effect_row = partial(results.build_finding_row, model, formatter=format_difference)
    return [
        *(_build_score_row(results, model, *score) for score in scores),
        build_effect_row(
            "Those without a key word fail more",
            f"{published_gap:+.1f}",
            lacking and others and estimate_difference(lacking, others),
            lambda estimate: verdicts.classify_effect(published_gap, estimate.bounds),
        ),
        build_effect_row(
            "Guided sentences fool it more",
            "five examples",
            metrics.get("guidance"),
            lambda estimate: verdicts.classify_effect(None, estimate.bounds),
        ),
    ]


def build_program_rows(results: Results) -> list[TableRow]:
    record = results[TABLE_MODEL]
    default_rate = coverage = None
    if programs := record.programs:
        default_rate = MetricEstimate(programs.same_as_baseline, record.metrics["audited"].count)
        coverage = _estimate_top_two_share(
            [program.tables for program in programs.default_programs]
        )
    published_counts = [table_count for table_count, _ in published.DEFAULT_PROGRAMS.values()]
    published_coverage = _estimate_top_two_share(published_counts)
    assert published_coverage
    build_row = partial(_build_score_row, results, TABLE_MODEL)
    return [
        build_row("Operators that need no question", studies.DEFAULT_OPERATOR_RATE, default_rate),
        build_row("Tables with one of two default programs", published_coverage.value, coverage),
        _build_recurrence_row(results, "The paper's triggers that recur", ""),
        _build_recurrence_row(results, "Its irrelevant triggers that recur", "*"),
    ]


def _estimate_top_two_share(counts: list[int]) -> MetricEstimate | None:
    return (
        MetricEstimate(100 * sum(sorted(counts)[-2:]) / sum(counts), sum(counts))
        if counts
        else None
    )


def _get_measured_triggers(results: Results) -> dict[str, list[str]]:
    programs = results[TABLE_MODEL].programs
    operators = programs.operators if programs else []
    return {operator.name: list(operator.triggers) for operator in operators}


def _build_recurrence_row(results: Results, name: str, suffix: str) -> TableRow:
    """Build the row for the percentage of published triggers ending in `suffix` that recur."""
    triggers = _get_measured_triggers(results)
    matches = [
        word.rstrip("*") in triggers.get(operator, ())
        for operator, words in published.TRIGGERS.items()
        for word in words.split()
        if word.endswith(suffix)
    ]
    measured = MetricEstimate(100 * sum(matches) / len(matches), len(matches)) if triggers else None
    return results.build_finding_row(
        TABLE_MODEL, name, "", measured, lambda rate: verdicts.classify_majority(rate.bounds)
    )


def build_trigger_rows(results: Results) -> list[TableRow]:
    triggers, rows = _get_measured_triggers(results), []
    for operator in dict.fromkeys([*published.TRIGGERS, *filter(triggers.get, triggers)]):
        words = published.TRIGGERS.get(operator, "").split()
        published_cell = ", ".join(f"*{word}" if word.endswith("*") else word for word in words)
        plain_words = [word.rstrip("*") for word in words]
        cell = _highlight_shared_words(triggers.get(operator, ()), plain_words)
        measured_cell = cell if triggers else verdicts.NOT_RUN
        rows.append({"Operator": operator, "Paper": published_cell, "Here": measured_cell})
    return rows


def build_default_program_rows(results: Results) -> list[TableRow]:
    programs, rows = results[TABLE_MODEL].programs, []
    default_programs = programs.default_programs if programs else []
    measured = {" ".join(program.operators): program for program in default_programs}
    for operators in {**measured, **published.DEFAULT_PROGRAMS}:
        published_count, names = published.DEFAULT_PROGRAMS.get(operators, (0, ""))
        program = measured.get(operators)
        table_count, column_names = (program.tables, program.column_names) if program else (0, {})
        rows.append(
            {
                "Operators": operators,
                "Paper's tables": str(published_count),
                "Its column names": ", ".join(names.split()),
                "Tables here": str(table_count) if measured else verdicts.NOT_RUN,
                "Column names here": _highlight_shared_words(column_names, names.split()),
            }
        )
    return rows
