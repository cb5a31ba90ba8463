"""Options that several commands share. Each option group is passed as a single argument."""

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import click
import msgspec

import askwhy_server
from askwhy import Client, Credentials, limits
from askwhy.channel import read_file
from askwhy.errors import InvalidInput
from askwhy_server.inference.config import ENDPOINT_ANSWER_TOKENS, ModelSettings
from askwhy_server.model_client.usage import Usage

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
FILE = click.Path(dir_okay=False, path_type=Path)
DIRECTORY = click.Path(file_okay=False, path_type=Path)
_INT64 = click.IntRange(-(2**63), 2**63 - 1)


def create_env_option(name: str, help: str, **attributes: Any) -> Decorator:
    """Create the option `name`, which the matching `ASKWHY_*` environment variable also sets."""
    envvar = "ASKWHY_" + name.removeprefix("--").replace("-", "_").upper()
    attributes |= {"envvar": envvar, "show_envvar": True, "show_default": "default" in attributes}
    return click.option(name, help=help, **attributes)


def create_option_group(
    argument_name: str, factory: Callable[..., object], option_names: list[str], *options: Decorator
) -> Decorator:
    """Create a decorator that adds `options` to a command.

    The values of `option_names` go to `factory`; the command gets its result as `argument_name`.
    """

    def decorator(command: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(command)
        def wrapper(**values: Any) -> Any:
            values[argument_name] = factory(**{name: values.pop(name) for name in option_names})
            return command(**values)

        decorated: Callable[..., Any] = wrapper
        for option in reversed(options):
            decorated = option(decorated)
        return decorated

    return decorator


def read_text(path: Path, max_bytes: int) -> str:
    try:
        return read_file(path, max_bytes).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidInput(f"{path} is not UTF-8 text; save it as UTF-8") from None


json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
seed_option = click.option(
    "--seed",
    default=0,
    show_default=True,
    callback=lambda ctx, option, seed: _INT64(seed, option, ctx),  # `type=` would print the range.
    help="The seed of every random choice.",
)


def parse_messages(text: str, path: Path) -> list[dict[str, Any]]:
    """Parse `text`, the content of `path`, as a JSON list of chat messages."""
    try:
        return msgspec.json.decode(text, type=list[dict[str, Any]])
    except msgspec.DecodeError as error:
        expected = "a JSON list of objects with role and content"
        raise InvalidInput(f"{path} must be {expected}: {error}") from None


def _create_model_settings(prompt_file: Path | None, **settings: Any) -> ModelSettings:
    if prompt_file:
        if settings["prompt"] is not None:
            raise InvalidInput("give either --prompt or --prompt-file")
        text = read_text(prompt_file, 4 * limits.MAX_PASSAGE_CHARACTERS)
        # Malformed JSON must be an error: as a template, the model would read it verbatim.
        is_json = prompt_file.suffix == ".json" or re.match(r"""\s*\[\s*\{\s*["']""", text)
        template = text.removesuffix("\n").removesuffix("\r")
        settings["prompt"] = parse_messages(text, prompt_file) if is_json else template
    source = click.get_current_context().get_parameter_source("max_answer_tokens")
    if source is click.ParameterSource.DEFAULT:  # The default depends on --base-url.
        del settings["max_answer_tokens"]
    if (extra_body := settings["extra_body"]) is not None:
        try:
            settings["extra_body"] = msgspec.json.decode(extra_body, type=dict[str, Any])
        except msgspec.DecodeError as error:
            raise InvalidInput(f"--extra-body must be a JSON object: {error}") from None
    return ModelSettings(**settings)


model_options = create_option_group(
    "model",
    _create_model_settings,
    ["prompt_file", *(field.name for field in fields(ModelSettings))],
    create_env_option(
        "--model",
        "A hub name, a directory, a bundled name or package.module:factory. Default: by context.",
    ),
    create_env_option(
        "--backend", "The runtime.", type=click.Choice(["torch", "onnx"]), default="torch"
    ),
    create_env_option("--device", "auto, cpu, cuda or cuda:N.", default=ModelSettings.device),
    create_env_option(
        "--precision",
        "The floating-point precision.",
        type=click.Choice(["auto", "float32", "float16", "bfloat16"]),
        default=ModelSettings.precision,
    ),
    create_env_option("--prompt", "For a generative model: text with {context} and {question}."),
    create_env_option(
        "--prompt-file", "A file with that text, or with a JSON list of chat messages.", type=FILE
    ),
    create_env_option(
        "--max-answer-tokens",
        "The length at which a generated answer is truncated. "
        f"With --base-url, the default is {ENDPOINT_ANSWER_TOKENS}.",
        default=int(ModelSettings.max_answer_tokens),
    ),
    create_env_option(
        "--revision", "The branch, tag or commit of a hub model. Default: its main branch."
    ),
    create_env_option(
        "--base-url", "An OpenAI-compatible endpoint that serves --model. Key: ASKWHY_API_KEY."
    ),
    create_env_option(
        "--attribution-model", "A local generative model that attributes the endpoint's answers."
    ),
    create_env_option(
        "--max-requests", "Concurrent requests to the endpoint.", default=ModelSettings.max_requests
    ),
    create_env_option(
        "--request-timeout",
        "Seconds to wait for the endpoint's reply.",
        type=float,
        default=ModelSettings.request_timeout,
    ),
    create_env_option("--extra-body", "A JSON object of further fields for the endpoint."),
)


def _create_credentials(token: str | None, token_file: Path | None, **tls: Any) -> Credentials:
    token = read_text(token_file, 4096) if token_file else token
    return Credentials(token, tls["tls_ca"], tls["tls_cert"], tls["tls_key"], tls["tls"])


credential_options = create_option_group(
    "credentials",
    _create_credentials,
    ["token", "token_file", "tls", "tls_ca", "tls_cert", "tls_key"],
    create_env_option("--token", "The bearer token."),
    create_env_option("--token-file", "A file that holds the bearer token.", type=FILE),
    create_env_option(
        "--tls", "Call servers over TLS, trusting the public authorities.", is_flag=True
    ),
    create_env_option("--tls-ca", "Call servers over TLS, trusting this authority.", type=FILE),
    create_env_option("--tls-cert", "This process's TLS certificate.", type=FILE),
    create_env_option("--tls-key", "That certificate's private key.", type=FILE),
)


def _print_usage(usage: Usage) -> None:
    click.echo(str(usage), err=True)


@dataclass(frozen=True)
class Service:
    """Where a command runs its model: on `server`, or in this process if that is None."""

    server: str | None
    attack_server: str | None
    model: ModelSettings
    credentials: Credentials

    def open_client(self) -> AbstractContextManager[Client]:
        """Return a client of `server`, or of a model that is loaded in this process."""
        settings = asdict(self.model)
        if not (address := self.server or self.attack_server):
            return askwhy_server.local(**settings, on_usage=_print_usage)
        model = settings.pop("model")
        for name, value in settings.items():
            if value != getattr(ModelSettings, name):
                option = "--" + name.replace("_", "-")
                raise InvalidInput(f"with --server, {option} is set on that server; leave it out")
        return Client(
            address, attack_address=self.attack_server, model=model, credentials=self.credentials
        )

    @contextmanager
    def open_api_arguments(self) -> Iterator[dict[str, Any]]:
        """Yield the keyword arguments that select this service in `run_audit` and `evaluate`."""
        if self.server or self.attack_server:
            with self.open_client() as client:
                yield {"client": client}
        else:
            yield asdict(self.model) | {"on_usage": _print_usage}


service_options = create_option_group(
    "service",
    Service,
    ["server", "attack_server", "model", "credentials"],
    create_env_option(
        "--server", "Use the deployment at HOST:PORT; --model then names one of its models."
    ),
    create_env_option("--attack-server", "HOST:PORT of its attack service. Default: --server."),
)


def add_service_options(command: Callable[..., Any]) -> Callable[..., Any]:
    return model_options(credential_options(service_options(command)))
