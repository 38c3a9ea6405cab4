"""Uploads that run beside training and can never stop it."""

import logging
import threading
from pathlib import Path

from . import remote

log = logging.getLogger(__name__)


class Copier:
    """Uploads one file at a time. A newer file for an address takes the place of one that still waits."""

    def __init__(self) -> None:
        self._jobs: dict[str, Path] = {}
        self._current: Path | None = None
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def submit(self, path: Path, url: str) -> None:
        with self._lock:
            self._jobs[url] = path
            if self._thread is None:
                self._thread = threading.Thread(target=self._work, daemon=True)
                self._thread.start()

    def in_use(self) -> set[Path]:
        with self._lock:
            return {path for path in (*self._jobs.values(), self._current) if path}

    def wait(self, seconds: float) -> None:
        if thread := self._thread:
            thread.join(seconds)
            if thread.is_alive():
                log.warning("A checkpoint is still being copied after %.0f s. Not waiting for it.", seconds)

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._jobs:
                    self._thread = self._current = None
                    return
                url = next(iter(self._jobs))
                path = self._current = self._jobs.pop(url)
            try:
                remote.upload(path, url)
            except Exception as error:
                log.warning("Could not copy %s to %s: %s. Training goes on.", path, url, error)
