"""`askwhy attack`"""

import click

from askwhy import limits
from askwhy.v1.attack_pb2 import AttackPlan, Phrase
from askwhy_server.attack import perturbations
from askwhy_server.attack.perturbations.phrase_search import PHRASE_SEARCH
from askwhy_server.attack.rescoring import apply_metric, get_service_metric
from askwhy_server.cli import exit_status, options, output
from askwhy_server.cli.context_options import ContextArgument, ContextCommand, add_context_options
from askwhy_server.cli.metric_options import add_metric_options
from askwhy_server.context.kinds import get_kind
from askwhy_server.reporting.attack_view import render_attack_report
from askwhy_server.server.metric_request import MetricRequest

attack_option = click.option(
    "--attack",
    "attacks",
    multiple=True,
    type=click.Choice(list(perturbations.ATTACKS)),
    metavar="NAME",
    help=f"Repeat it for several: {', '.join(perturbations.ATTACKS)}. Default: docs/attacks.md.",
)


@click.command(cls=ContextCommand)
@click.argument("question")
@add_context_options
@click.option("--gold", multiple=True, help="A reference answer. Default: the model's prediction.")
@attack_option
@click.option("--prefix", multiple=True, help="A phrase for phrase-search to prepend.")
@click.option("--suffix", multiple=True, help="A phrase for phrase-search to append.")
@options.seed_option
@add_metric_options
@options.json_option
@options.add_service_options
def attack(
    question: str,
    context: ContextArgument,
    gold: tuple[str, ...],
    attacks: tuple[str, ...],
    prefix: tuple[str, ...],
    suffix: tuple[str, ...],
    seed: int,
    metric: str | None,
    judge: str | None,
    as_json: bool,
    service: options.Service,
) -> int:
    """Run adversarial attacks on QUESTION, given in quotes (docs/attacks.md)."""
    limits.check_question(question)
    perturbations.select_attacks(attacks, get_kind(context.message), has_variants=False)
    phrases = [Phrase(text=text) for text in prefix]
    phrases += [Phrase(text=text, suffix=True) for text in suffix]
    if phrases and attacks:
        attacks += (PHRASE_SEARCH.name,)
    request = MetricRequest(metric, judge)
    with request.open_judge(), service.open_client() as client, context.add_path_to_errors():
        report = client.attack(
            question,
            context=context.message,
            gold=gold or None,
            attacks=attacks,
            seed=seed,
            plan=AttackPlan(phrases=phrases),
            metric=get_service_metric(request.metric) if request.metric else None,
        )
        if request.metric:
            bound_metric = request.metric.bind_question(question, context.message)
            apply_metric(report, bound_metric, gold or None)
    if as_json:
        output.print_json(report)
    else:
        output.create_console().print(render_attack_report(report))
    return exit_status.INCOMPLETE if any(result.no_verdict for result in report.results) else 0
