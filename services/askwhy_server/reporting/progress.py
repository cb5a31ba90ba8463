"""Displays the progress of an audit or an evaluation, with an estimate of the remaining time."""

import time
from contextlib import AbstractContextManager
from datetime import timedelta

import rich.progress
from rich.console import Console

from askwhy_server.audit.progress import Progress

_LOG_INTERVAL_SECONDS = 30


class ProgressReporter(AbstractContextManager["ProgressReporter"]):
    """A progress callback that draws a bar on a terminal, and otherwise logs periodic lines."""

    def __init__(self, console: Console) -> None:
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
            disable=not console.is_interactive,
        )
        self._task_id = self._bar.add_task("Starting", total=None)
        self._logged_title, self._log_time = "", 0.0

    def __call__(self, progress: Progress) -> None:
        title, completed, total = progress
        now = time.monotonic()
        if not completed:
            self._start_time = now  # The estimate excludes the time to load the model.
            self._bar.start()
            return
        eta = timedelta(seconds=round((now - self._start_time) * (total - completed) / completed))
        line = f"{title}: {completed / total:.0%} of the work done, about {eta} left"
        self._bar.update(self._task_id, description=line, completed=completed, total=total)
        is_log_due = title != self._logged_title or now - self._log_time > _LOG_INTERVAL_SECONDS
        if self._bar.disable and is_log_due:
            self._logged_title, self._log_time = title, now
            self._bar.console.print(line)

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()
