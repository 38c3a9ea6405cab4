"""Progress on stderr: a bar on a terminal, and an occasional line in a log file."""

import time

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

_SECONDS_BETWEEN_REDRAWS = 0.25
_SECONDS_BETWEEN_LINES = 20


class Bar:
    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        self._progress: Progress | None = None
        self._shown_at = time.monotonic()

    def say(self, line: str) -> None:
        """A line that stays."""
        self._console.print(line)
        self._shown_at = time.monotonic()

    def show(self, share: float, text: str) -> None:
        """How far the work is, unless that was shown a moment ago."""
        waited = time.monotonic() - self._shown_at
        if not self._console.is_terminal:
            if waited >= _SECONDS_BETWEEN_LINES:
                self.say(text)
        elif waited >= _SECONDS_BETWEEN_REDRAWS:
            progress = self._progress = self._progress or self._start()
            progress.update(progress.task_ids[0], completed=share, description=text, refresh=True)
            self._shown_at = time.monotonic()

    def close(self) -> None:
        if self._progress:
            self._progress.stop()
            self._progress = None

    def _start(self) -> Progress:
        columns = (BarColumn(12), TaskProgressColumn(), TextColumn("{task.description}", markup=False))
        progress = Progress(*columns, console=self._console, auto_refresh=False, transient=True)
        progress.add_task("", total=1)
        progress.start()
        return progress
