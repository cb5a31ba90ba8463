"""`askwhy ui`"""

import threading
import webbrowser

import click

from askwhy import Credentials
from askwhy_server import logs
from askwhy_server.cli import options, output
from askwhy_server.inference.config import ModelSettings
from askwhy_server.server.app import RunningServer, serve_until_signal
from askwhy_server.server.config import ServerSettings


@click.command()
@click.option(
    "--port", type=click.IntRange(0, 2**16 - 1), default=0, help="Default: any free port."
)
@click.option("--no-browser", is_flag=True, help="Only print the page's address.")
@options.model_options
@options.credential_options
@options.json_option
def ui(
    port: int, no_browser: bool, model: ModelSettings, credentials: Credentials, as_json: bool
) -> None:
    """Serve the interactive page on loopback, and open it in a browser."""
    logs.start_logging("warning")
    settings = ServerSettings(
        model=model, http=f"127.0.0.1:{port}", credentials=credentials, grace_seconds=0
    )

    def open_page(server: RunningServer) -> None:
        if model.base_url:
            click.get_current_context().call_on_close(lambda: click.echo(server.usage, err=True))
        if as_json:
            output.print_json({"http": server.http_url})
        else:
            click.echo(server.http_url)
        output.print_status("The page is ready. Press Ctrl-C to stop.")
        if not no_browser:  # `webbrowser.open` blocks until some browsers exit.
            threading.Thread(target=webbrowser.open, args=[server.http_url], daemon=True).start()

    if model.model:
        output.print_status(f"Loading {model.model}")
    serve_until_signal(settings, open_page)
