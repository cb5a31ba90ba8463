"""Run the steps that have no current record, and write the results page from all records.

make reproduce [DATA=directory] [ONLY="step ..."] [REDO="step ..." | REDO=all]
"""

import sys
from pathlib import Path

import click

from askwhy.errors import InvalidInput
from askwhy_server.storage.atomic import write_atomically
from benchmarks.reproduce.page import render_files
from benchmarks.reproduce.plan import DATA_SOURCES, STEPS
from benchmarks.reproduce.steps import Directories, run_steps

STEP_NAMES = [step.name for step in STEPS]
_DIRECTORY = click.Path(file_okay=False, path_type=Path)


@click.command(help=__doc__)
@click.option("--data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--only", multiple=True, type=click.Choice(STEP_NAMES), help="Run no other step.")
@click.option("--redo", multiple=True, type=click.Choice([*STEP_NAMES, "all"]), metavar="STEP|all")
@click.option("--work", type=_DIRECTORY, default=".cache/reproduce", show_default=True)
@click.option("--results", type=_DIRECTORY, default="benchmarks/results", show_default=True)
@click.option("--docs", type=_DIRECTORY, default="docs/reproduction", show_default=True)
def main(
    data: Path | None,
    only: tuple[str, ...],
    redo: tuple[str, ...],
    work: Path,
    results: Path,
    docs: Path,
) -> None:
    steps = [step for step in STEPS if not only or step.name in (*only, *redo)]
    redo_names = STEP_NAMES if "all" in redo else redo
    try:
        try:
            is_successful = run_steps(
                steps, Directories(data, work, results), redo_names, DATA_SOURCES
            )
        finally:
            for name, text in render_files(results).items():
                with write_atomically(docs / name) as temporary_path:
                    temporary_path.write_text(text, "utf-8")
                click.echo(f"Wrote {docs / name}", err=True)
    except InvalidInput as error:
        raise click.UsageError(str(error)) from None
    sys.exit(0 if is_successful else 1)


if __name__ == "__main__":
    main()
