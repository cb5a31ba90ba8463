"""`askwhy scenes`"""

from pathlib import Path
from typing import Any

import click
import msgspec

from askwhy_server.cli import options, output
from askwhy_server.reference_models.dmn.scenes.scene_graph import HEIGHT, SPLITS, WIDTH
from askwhy_server.reference_models.dmn.scenes.writer import SplitConfig, write_split
from askwhy_server.reporting.formatting import escape_control_characters

# More questions would exceed the maximum size of a data file.
_QUESTION_COUNT = click.IntRange(1, 1_000_000)


@click.command(context_settings={"show_default": True})
@click.option("--out", required=True, type=Path, metavar="DIR", help="The output directory.")
@click.option("--count", required=True, type=_QUESTION_COUNT, help="The number of questions.")
@click.option("--seed", default=SplitConfig.seed, help="Equal seeds generate equal files.")
@click.option(
    "--split", type=click.Choice(SPLITS), default=SplitConfig.split, help="Splits share no scene."
)
@click.option(
    "--per-scene",
    type=click.IntRange(1, 100),
    default=SplitConfig.per_scene,
    help="Questions per scene.",
)
@click.option(
    "--scale",
    type=click.IntRange(1, 10),
    default=SplitConfig.scale,
    help=f"Multiplies the image size of {WIDTH}x{HEIGHT} pixels.",
)
@click.option(
    "--zero-hop-weight",
    type=click.IntRange(1, 100),
    default=SplitConfig.zero_hop_weight,
    help="The frequency of zero-hop questions, as a multiple of their frequency in CLEVR.",
)
@options.json_option
def scenes(out: Path, as_json: bool, **config_fields: Any) -> None:
    """Generate images and questions in CLEVR's style and layout (docs/reproduction/scenes.md)."""
    config = SplitConfig(**config_fields)
    with output.create_progress_bar() as bar:
        task = bar.add_task("Questions", total=config.count)
        summary = write_split(out, config, lambda count: bar.advance(task, count))
    if as_json:
        output.print_json(msgspec.to_builtins(summary, enc_hook=str))
    else:
        click.echo(f"Questions: {summary.num_questions:,}. Scenes: {summary.num_scenes:,}.")
        click.echo(escape_control_characters(f"The data file is {summary.questions_file}"))
