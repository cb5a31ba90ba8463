"""`askwhy export`"""

from dataclasses import asdict
from pathlib import Path

import click

from askwhy.v1.types_pb2 import CONTEXT_KIND_PASSAGE
from askwhy_server.cli import options, output
from askwhy_server.inference.config import DEFAULT_MODELS
from askwhy_server.reporting.formatting import escape_control_characters

_DEFAULT_MODEL = DEFAULT_MODELS[CONTEXT_KIND_PASSAGE]


@click.command()
@options.create_env_option(
    "--model", "A hub name, a bundled name or a directory.", default=_DEFAULT_MODEL
)
@click.option("--out", required=True, type=Path, metavar="DIR", help="The output directory.")
@options.json_option
def export(model: str, out: Path, as_json: bool) -> None:
    """Export a model as ONNX graphs, for --backend onnx (docs/backends.md lists the models)."""
    from askwhy_server.loading.onnx_export.exporter import ExportMismatchError, export_model

    try:
        manifest = export_model(model, out, output.print_status)
    except ExportMismatchError as error:
        raise click.ClickException(str(error)) from None  # A failed check exits with status 1.
    if as_json:
        output.print_json({"out": str(out), **asdict(manifest)})
    else:
        summary = f"Wrote {out}, within {manifest.difference:.0e} of torch."
        click.echo(escape_control_characters(summary))
        click.echo(escape_control_characters(f"Use it with --backend onnx --model {out}"))
