"""Uploads that run beside training and can never stop it."""

import hashlib
import logging
import threading
from collections.abc import Iterable
from pathlib import Path

from diffusion_core.errors import CheckpointError

from . import remote
from .folder import CheckpointFolder
from .record import read_record

log = logging.getLogger(__name__)

# Schedulers kill a job about 30 s after SIGTERM; a finished stage can wait, but not for a dead link.
PATIENCE_AFTER_SIGNAL, PATIENCE = 20, 1500


class Copier:
    """Uploads one file at a time. A newer file for an address takes the place of one that still waits."""

    def __init__(self, places: Iterable[str]) -> None:
        self.places = tuple(places)
        for place in self.places:
            remote.check_place(place)
        self._jobs: dict[str, Path] = {}
        self._current: tuple[str, Path] | None = None
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def send(self, stage: str, folder: CheckpointFolder) -> None:
        """Starts copying the latest and the best checkpoint to each place that lacks them."""
        if not self.places:
            return
        wanted = {"latest": folder.latest(), "best": folder.best()}
        for place in self.places:
            for label, path in wanted.items():
                url = remote.address(place, stage, label)
                if path and not _has_arrived(path, url):
                    self._submit(path, url)

    def in_use(self) -> set[Path]:
        with self._lock:
            waiting = set(self._jobs.values())
            return waiting | {self._current[1]} if self._current else waiting

    def wait(self, seconds: float = PATIENCE) -> None:
        if thread := self._thread:
            thread.join(seconds)
            if thread.is_alive():
                log.warning("A checkpoint is still being copied after %.0f s. Not waiting for it.", seconds)

    def _submit(self, path: Path, url: str) -> None:
        with self._lock:
            if self._current != (url, path):
                self._jobs[url] = path
            if self._thread is None:
                self._thread = threading.Thread(target=self._work, daemon=True)
                self._thread.start()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._jobs:
                    self._thread = self._current = None
                    return
                url = next(iter(self._jobs))
                path = self._jobs.pop(url)
                self._current = url, path
            try:
                remote.upload(path, url)
                _receipt(path, url).write_text(_signature(path))
            except Exception as error:
                log.warning("Could not copy %s to %s: %s. It is tried again later.", path, url, error)


def _receipt(path: Path, url: str) -> Path:
    """Names the file that last reached `url`. Losing it costs only another upload."""
    return path.with_name(f".copied-{hashlib.sha256(url.encode()).hexdigest()[:12]}")


def _signature(path: Path) -> str:
    return f"{path.name} {read_record(path)['tensors_crc32']}"


def _has_arrived(path: Path, url: str) -> bool:
    try:
        return _receipt(path, url).read_text(errors="replace") == _signature(path)
    except OSError:
        return False
    except CheckpointError:
        return True  # A damaged file must not take the place of a whole copy.
