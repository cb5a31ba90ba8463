"""`--metric` and `--judge`, for the commands that score answers."""

from collections.abc import Callable
from typing import Any

import click

from askwhy_server.datasets import METRICS

_metric_option = click.option(
    "--metric",
    type=click.Choice(list(METRICS)),
    help="How answers are scored. Default: contains for a generative model, else by the data.",
)
_judge_option = click.option(
    "--judge",
    metavar="MODEL",
    help="Score answers with this generative model, or with package.module:function.",
)


def add_metric_options(command: Callable[..., Any]) -> Callable[..., Any]:
    return _metric_option(_judge_option(command))
