"""Measures how well trust signals predict attack success (docs/reproduction/attack-results.md).

python -m benchmarks.attacks.trust AUDIT...
"""

from collections.abc import Callable, Sequence
from pathlib import Path

import click
import numpy as np

from askwhy.v1.attack_pb2 import EXPECTATION_STAY, AttackReport
from askwhy.v1.attribution_pb2 import Explanation
from askwhy_server.attack.scoring import CORRECT_THRESHOLD
from askwhy_server.attack.vocabulary import is_content_word
from benchmarks.attacks.effectiveness import PATH, load_records
from benchmarks.discrimination import compute_auc, compute_auc_gain
from benchmarks.measurement import print_table


def _compute_content_share(explanation: Explanation) -> float:
    """Return the fraction of the summed absolute word scores that content words have."""
    total = sum(abs(word.score) for word in explanation.words) or 1
    return sum(abs(word.score) for word in explanation.words if is_content_word(word.text)) / total


def _compute_top_word_share(explanation: Explanation) -> float:
    """Return the largest absolute word score as a fraction of their sum."""
    magnitudes = [abs(word.score) for word in explanation.words]
    return max(magnitudes) / (sum(magnitudes) or 1)


# The two shares are not in `Trust`. They are listed so that this decision can be re-evaluated.
SIGNALS: dict[str, Callable[[Explanation], float]] = {
    "same_as_baseline": lambda explanation: explanation.trust.same_as_baseline,
    "question_reliance": lambda explanation: explanation.trust.question_reliance,
    "content_share": _compute_content_share,
    "top_word_share": _compute_top_word_share,
}


def _is_attack_successful(report: AttackReport, names: Sequence[str]) -> bool:
    """Return whether an attack in `names`, or any invariance attack if it is empty, succeeded."""
    return any(
        result.name in names if names else result.expectation == EXPECTATION_STAY
        for result in report.results
        if result.broke
    )


@click.command()
@click.argument("audits", type=PATH, nargs=-1, required=True)
@click.option("--attack", "names", multiple=True, help="Default: all invariance attacks.")
def main(audits: Sequence[Path], names: Sequence[str]) -> None:
    """Print each signal's AUC for predicting a successful attack on a correct answer."""
    all_reports = (record.report for record in load_records(audits))
    reports = [report for report in all_reports if report.original >= CORRECT_THRESHOLD]
    labels = np.array([_is_attack_successful(report, names) for report in reports], float)
    print(f"attacks succeeded on {labels.sum():.0f} of {len(labels)} correct answers\n")
    probabilities = np.array([report.explanation.probability for report in reports])
    rows = [{"Signal": "probability", "AUC": f"{compute_auc(probabilities, labels):.2f}"}]
    for name, compute_signal in SIGNALS.items():
        values = np.array([compute_signal(report.explanation) for report in reports], float)
        gain = "{:+.3f} ({:+.3f} to {:+.3f})".format(
            *compute_auc_gain(values, probabilities, labels)
        )
        rows.append({"Signal": name, "AUC": f"{compute_auc(values, labels):.2f}", "AUC gain": gain})
    print_table(rows)


if __name__ == "__main__":
    main()
