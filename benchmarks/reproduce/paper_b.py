"""Builds the table rows that compare the DMN with "Show Why the Answer is Correct!"."""

from collections.abc import Mapping, Sequence

from askwhy_server.audit.analyses.attention import ATTENTION, ATTRIBUTION, CHOICE_ATTRIBUTION
from benchmarks.reproduce import published, verdicts
from benchmarks.reproduce.estimates import MetricEstimate
from benchmarks.reproduce.published import FIXED_PARSER, FULL, NO_ATTENTION
from benchmarks.reproduce.results import Results, TableRow, format_difference, format_estimate

MODEL = "dmn-audit"
NETWORK_TITLES = {
    FULL: "Whole network",
    "full-short": "Whole network, short run",
    NO_ATTENTION: "Baseline I: no attention",
    FIXED_PARSER: "Baseline II: fixed parser",
    "cloning": "Cloning alone",
    "scratch": "REINFORCE alone",
    "question-only": "Question only",
}
ScoreTable = Mapping[str, Sequence[float]]
"""The published scores of each network, in column order."""


def build_accuracy_rows(
    results: Results, step_name: str, published_scores: ScoreTable, columns: Sequence[str]
) -> list[TableRow]:
    """Build a published and a measured row for each network. Missing `columns` stay empty."""
    metrics, rows = results[step_name].metrics, []
    headers = [column.replace("yes-no", "yes/no").capitalize() for column in columns]

    def add_row(title: str, source: str, cells: Sequence[str]) -> None:
        padded_cells = zip(headers, [*cells, *[""] * len(headers)], strict=False)
        rows.append({"Network": title, "": source, **dict(padded_cells)})

    for network, title in NETWORK_TITLES.items():
        scores = [metrics.get(f"{network}/{column}") for column in columns]
        if network in published_scores:
            add_row(title, "paper", [f"{score:.1f}" for score in published_scores[network]])
        if any(scores):
            add_row(title, "here", [format_estimate(score) if score else "" for score in scores])
        elif network in published_scores:
            add_row(title, "here", [results.format_not_run(step_name)])
    if any(scores := [metrics.get(f"{FULL}/{column}") for column in columns]):
        add_row("Questions", "here", [f"{score.count:,}" if score else "" for score in scores])
    for network in published_scores:
        if network not in NETWORK_TITLES:
            add_row(network, "paper", [f"{score:.1f}" for score in published_scores[network]])
    return rows


def build_ablation_rows(
    results: Results, step_name: str, published_scores: ScoreTable, dataset_title: str
) -> list[TableRow]:
    metrics = results[step_name].metrics

    def get_gain(network: str) -> MetricEstimate | None:
        return metrics.get(f"full-short minus {network}") or metrics.get(f"full minus {network}")

    image_gain = get_gain("question-only")
    image_interval = image_gain.bounds if image_gain else None

    def build_row(ablation: str, name: str) -> TableRow:
        published_gain = published_scores[FULL][0] - published_scores[ablation][0]
        return results.build_finding_row(
            MODEL,
            f"{name}, on {dataset_title}",
            f"{published_gain:+.1f}",
            get_gain(ablation),
            lambda gain: verdicts.classify_ablation(published_gain, gain.bounds, image_interval),
            step_name,
            format_difference,
        )

    accuracy_row = results.build_finding_row(
        MODEL,
        f"Accuracy on {dataset_title}",
        "in the table",
        metrics.get(f"{FULL}/overall"),
        lambda _: verdicts.NOT_COMPARABLE,
        step_name,
        lambda _: "in the table",
    )
    return [
        accuracy_row,
        build_row(NO_ATTENTION, "Attention helps"),
        build_row(FIXED_PARSER, "Learned layouts beat a parser's"),
    ]


def record_prior_work_verdict(results: Results) -> str:
    """Record that the networks of prior work were not run, and return that verdict as Markdown."""
    count = len({*published.CLEVR, *published.VQA} - set(NETWORK_TITLES))
    finding = f"The {count} earlier networks of tables II and III"
    verdict = f"{verdicts.NOT_RUN}: askwhy does not implement them"
    return results.record_verdict(MODEL, finding, verdict)


def build_attention_rows(results: Results) -> list[TableRow]:
    metrics = results[MODEL].metrics
    if "any word effect" not in metrics:
        return [{"Attention against attribution": results.format_not_run(MODEL)}]

    def format_points(name: str) -> str:
        return format_estimate(metrics[name]) if name in metrics else ""

    def format_correlation(name: str | None) -> str:
        if not (estimate := metrics.get(f"{name} correlation")):
            return ""
        mean, low, high = (value / 100 for value in (estimate.value, *estimate.bounds))
        return f"{mean:.2f} ({low:.2f} to {high:.2f})"

    predictor_titles = {
        ATTENTION: "The network's attention",
        ATTRIBUTION: "The answer's attribution",
        CHOICE_ATTRIBUTION: "The layout's attribution",
        "advantage": "The answer's attribution minus attention",
        "any word": "Chance",
    }
    agreement_names = {ATTRIBUTION: "answer", CHOICE_ATTRIBUTION: "choices"}
    return [
        {
            "Words weighed by": title,
            "Rank correlation with attention": format_correlation(agreement_names.get(name)),
            "Same top word, %": format_points(f"{agreement_names.get(name)} top word"),
            "Rank correlation with deletion": format_correlation(name),
            "Deleting the top word moves the probability by": format_points(f"{name} effect"),
        }
        for name, title in predictor_titles.items()
    ]
