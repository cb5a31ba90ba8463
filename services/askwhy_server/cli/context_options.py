"""The options that give a question's context and conversation."""

import os.path
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import click

from askwhy import limits
from askwhy.errors import InvalidContext, InvalidInput
from askwhy.requests import Options, make_context, validate_options
from askwhy.v1.types_pb2 import Context
from askwhy_server.cli import output
from askwhy_server.cli.options import FILE, create_option_group, parse_messages, read_text

_MAX_TEXT_BYTES = 4 * limits.MAX_PASSAGE_CHARACTERS
_ORDER_KEY = "askwhy.parameter_order"
_SINGLE_OPTIONS = (
    *("--table", "--image", "--system", "--history", "--prompt", "--prompt-file"),
    *("--data", "--answer", "--focus", "--attribute"),
)


class ContextCommand(click.Command):
    """A command with `CONTEXT_OPTIONS`. It records the order of all options, which click discards.

    It also refuses a repeated option of `_SINGLE_OPTIONS`, of which click would keep the last.
    """

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        *_, parameters = self.make_parser(ctx).parse_args(list(args))
        ctx.meta[_ORDER_KEY] = flags = [parameter.opts[0] for parameter in parameters]
        for flag, count in Counter(flags).items():
            if count > 1 and flag in _SINGLE_OPTIONS:
                raise click.UsageError(f"{flag} is given {count} times; give it once")
        return super().parse_args(ctx, args)


@dataclass(frozen=True)
class ContextArgument:
    """The context from the command line, and the files that its content was read from."""

    message: Context
    files: Sequence[Path]

    @contextmanager
    def add_path_to_errors(self) -> Iterator[None]:
        """Prefix an `InvalidContext` message with the context's file, unknown to the server."""
        try:
            yield
        except InvalidContext as error:
            if len(self.files) == 1 and not self.message.HasField("documents"):
                raise InvalidContext(f"{self.files[0]}: {error}") from None
            raise


def read_context_argument(
    passage: Sequence[str],
    passage_file: Sequence[Path],
    table: Path | None,
    image: Path | None,
    system: str | None,
    history: Path | None,
) -> ContextArgument:
    """Read and validate the context. Two or more passages are documents."""
    if sum(map(bool, (passage or passage_file, table, image))) != 1:
        raise InvalidInput(
            "give exactly one of --passage, --passage-file, --table and --image; "
            "for several documents, repeat --passage or --passage-file"
        )
    documents = _read_documents(passage, passage_file)
    messages = parse_messages(read_text(history, _MAX_TEXT_BYTES), history) if history else None
    argument = ContextArgument(Context(), [*passage_file, *filter(None, (table, image))])
    if len(documents) > 1:
        argument.message.documents.SetInParent()
    with argument.add_path_to_errors(), validate_options({}, Options):
        message = make_context(
            passage=documents[0]["text"] if len(documents) == 1 else None,
            documents=documents if len(documents) > 1 else None,
            table=table,
            image=image,
            system=system,
            history=messages,
        )
    return ContextArgument(message, argument.files)


def _read_documents(texts: Sequence[str], paths: Sequence[Path]) -> list[dict[str, str]]:
    """Return the documents in command-line order. A file's id is its name, or else its path."""
    name_counts = Counter(path.name for path in paths)
    remaining_texts, remaining_paths, documents = iter(texts), iter(paths), []
    for flag in click.get_current_context().meta[_ORDER_KEY]:
        if flag == "--passage":
            documents.append({"text": (text := next(remaining_texts))})
            if os.path.isfile(text):  # noqa: PTH113 (Path.is_file raises on long text)
                hint = f"--passage is the text itself. To read {text}, give --passage-file."
                output.print_status(hint)
        elif flag == "--passage-file":
            text = read_text(path := next(remaining_paths), _MAX_TEXT_BYTES)
            with ContextArgument(Context(), [path]).add_path_to_errors():
                limits.check_passage(text)
            name = path.name if name_counts[path.name] == 1 else path
            documents.append({"id": click.format_filename(name), "text": text})
    return documents


CONTEXT_NAMES = ["passage", "passage_file", "table", "image", "system", "history"]
CONTEXT_OPTIONS = (
    click.option(
        "--passage",
        multiple=True,
        help="The text that the question is about. Repeat it for several documents.",
    ),
    click.option("--passage-file", type=FILE, multiple=True, help="A UTF-8 file with such a text."),
    click.option("--table", type=FILE, help="A CSV, TSV or XLSX file."),
    click.option("--image", type=FILE, help="A JPEG, PNG, WebP, GIF, BMP or TIFF file."),
    click.option("--system", help="A chat model's system message."),
    click.option(
        "--history", type=FILE, help="A JSON list of earlier messages, each with role and content."
    ),
)
add_context_options = create_option_group(
    "context", read_context_argument, CONTEXT_NAMES, *CONTEXT_OPTIONS
)
