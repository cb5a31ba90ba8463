"""JSON log lines on standard error. They never contain a question, a context or an answer."""

import logging
import sys
import traceback

import structlog

_logger = logging.getLogger("askwhy.server")
_logger.addHandler(logging.NullHandler())

log: structlog.stdlib.BoundLogger = structlog.wrap_logger(
    _logger,
    wrapper_class=structlog.stdlib.BoundLogger,
    processors=[
        structlog.stdlib.filter_by_level,
        structlog.stdlib.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        structlog.processors.JSONRenderer(),
    ],
).bind()


def start_logging(level: str) -> None:
    """Write records of `level` ("info", "warning" or "error") and above to standard error."""
    _logger.addHandler(logging.StreamHandler(sys.stderr))
    _logger.setLevel(level.upper())
    _logger.propagate = False


def log_exception(error: Exception, request_id: str) -> None:
    """Log the type and stack trace of `error`. Its message is omitted: it may contain user text."""
    frames = traceback.extract_tb(error.__traceback__)
    stack = [f"{frame.filename}:{frame.lineno} {frame.name}" for frame in frames]
    log.error("crash", request_id=request_id, type=type(error).__name__, stack=stack)
