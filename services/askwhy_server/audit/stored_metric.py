"""Keeps the metric of a stored audit, when a run resumes it or is gated against it."""

from collections.abc import Iterable

from askwhy.errors import InvalidInput
from askwhy_server.attack.scoring import STABILITY
from askwhy_server.audit.run_directory import MANIFEST_FILENAME, SCORING_KEY, RunDirectory
from askwhy_server.datasets import METRICS, Dataset, Metric
from askwhy_server.datasets.metrics.squad import has_unspaced_script


def resolve_metric(
    requested: Metric | None, dataset: Dataset, directories: Iterable[RunDirectory]
) -> Metric | None:
    """Return the metric that `requested` and the audits in `directories` share, or None if unset.

    Raises `InvalidInput` if they differ. A stored judge must be requested again, so that reading
    an audit never imports code or loads a model.
    """
    metric = requested
    for directory in directories:
        if not directory.has_file(MANIFEST_FILENAME):
            continue
        identifier = _read_identifier(directory, dataset)
        metric = metric or METRICS.get(identifier)
        if not metric or metric.identifier != identifier:
            option = identifier if identifier.startswith("judge ") else f"metric {identifier}"
            remedy = "or run that audit again in a new directory"
            raise InvalidInput(f"{directory.path} is scored with --{option}; give that, {remedy}")
    return metric


def _read_identifier(directory: RunDirectory, dataset: Dataset) -> str:
    manifest = directory.read_manifest()
    if SCORING_KEY in manifest:
        return str(manifest[SCORING_KEY])
    # Without that key, an audit has the data set's short-answer metric, and F1 counts words.
    name = str(manifest.get("metric", STABILITY))
    name = dataset.metric.name if name == STABILITY else name
    texts = (text for row in dataset.examples for text in (row.question, *(row.answers or ())))
    return "word-f1" if name == "f1" and any(map(has_unspaced_script, texts)) else name
