"""The `askwhy train` command."""

import shlex
from pathlib import Path

import click

from askwhy_server.cli import options, output
from askwhy_server.reference_models import NETWORKS, find_checkpoint
from askwhy_server.reporting.formatting import escape_control_characters
from askwhy_server.storage.checkpoint import Checkpoint


@click.command(epilog=f"NETWORK is one of {', '.join(NETWORKS)}.")
@click.argument("network", type=click.Choice(list(NETWORKS)), metavar="NETWORK")
@click.argument("data", type=options.FILE)
@click.option("--out", type=options.DIRECTORY, required=True, help="The checkpoint directory.")
@click.option("--dev", type=options.FILE, help="The development data. Default: a held-out split.")
@click.option(
    "--preset", default="small", show_default=True, help="small, published or published-vqa (dmn)."
)
@click.option("--set", "overrides", multiple=True, metavar="NAME=VALUE", help="Override a setting.")
@click.option("--from", "initial_model", metavar="MODEL", help="The initial checkpoint or model.")
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, show_default=True)
@options.create_env_option("--device", "auto, cpu, cuda or cuda:N.", default="auto")
@click.option(
    "--precision",
    type=click.Choice(["auto", "float32", "mixed"]),
    default="auto",
    help="Default: mixed on a GPU, and on a CPU where that is faster.",
)
@options.json_option
def train(
    network: str,
    data: Path,
    out: Path,
    dev: Path | None,
    preset: str,
    overrides: tuple[str, ...],
    initial_model: str | None,
    seed: int,
    device: str,
    precision: str,
    as_json: bool,
) -> None:
    """Train NETWORK on DATA. The same command resumes a run (docs/reproduction/training.md)."""
    # These modules import torch, which takes seconds that `--help` should not wait for.
    from askwhy_server.reference_models.training import resolve_settings, train_network
    from askwhy_server.training.run_directory import RunRecord
    from askwhy_server.training.settings import serialize_settings
    from askwhy_server.training.task import TrainingJob

    settings, checkpoint = resolve_settings(network, preset, overrides), None
    if initial_model:
        checkpoint = find_checkpoint(initial_model, network) or Checkpoint.open(Path(initial_model))
    with output.create_progress_bar() as progress:
        task_id = progress.add_task("Training", visible=False)

        def print_message(message: str) -> None:
            progress.console.print(escape_control_characters(message), soft_wrap=True)

        def update_progress(record: RunRecord) -> None:
            progress.update(task_id, completed=record.step, total=record.steps, visible=True)

        job = TrainingJob(data, out, dev, seed, initial_checkpoint=checkpoint, log=print_message)
        record = train_network(network, job, settings, device, precision, update_progress)
    if record is None:
        return
    if not record.is_finished:
        output.print_status(f"Stopped at step {record.step:,}. The same command resumes.")
        raise click.Abort
    if as_json:
        fields = serialize_settings(record)  # Converts NaN to null, as in training.json.
        output.print_json({"out": str(out), "dev": fields["history"][-1]["dev"], **fields})
    else:
        model = shlex.quote(f"./{out}" if str(out) in NETWORKS else str(out))
        click.echo(f"Trained for {record.steps:,} steps. Use it with --model {model}")
