"""The askwhy services: `local` runs them in this process; `run_audit` and `evaluate` use them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from askwhy_server.api import evaluate, run_audit
    from askwhy_server.server.local import local

__all__ = ["evaluate", "local", "run_audit"]


def __getattr__(name: str) -> Any:
    # Imported lazily, so that `askwhy --help` and remote commands do not load the server.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(".server.local" if name == "local" else ".api", __name__), name)
