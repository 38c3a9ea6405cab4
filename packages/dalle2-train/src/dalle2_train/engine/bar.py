"""Progress on stderr: a bar on a terminal, and an occasional line in a log file."""

import time

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

_SECONDS_BETWEEN_REDRAWS = 0.25
_SECONDS_BETWEEN_LINES = 20


class Bar:
    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        columns = (BarColumn(12), TaskProgressColumn(), TextColumn("{task.description}", markup=False))
        self._progress = Progress(*columns, console=self._console, auto_refresh=False, transient=True)
        self._task = self._progress.add_task("", total=1)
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
            self._progress.update(self._task, completed=share, description=text)
            self._progress.start()
            self._progress.refresh()
            self._shown_at = time.monotonic()

    def close(self) -> None:
        self._progress.live.stop()  # The next `show` starts it again.
