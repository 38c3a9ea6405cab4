"""Checkpoints elsewhere: at an fsspec URL, on the Hugging Face Hub or in Weights & Biases.

An address is PLACE/STAGE/latest.safetensors or PLACE/STAGE/best.safetensors, whatever the service.
"""

import hashlib
import logging
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from diffusion_core.errors import CheckpointError, InputError

from .file import SUFFIX, Checkpoint, first_format_of, read_record
from .folder import CheckpointFolder
from .services import service_of

log = logging.getLogger(__name__)

# Schedulers kill a job about 30 s after SIGTERM; a finished stage can wait, but not for a dead link.
PATIENCE_AFTER_SIGNAL, PATIENCE = 20, 1500


class NothingThere(CheckpointError):
    """The service answered, and has no such file."""


def address(place: str, stage: str, label: str) -> str:
    return f"{place.rstrip('/')}/{stage}/{label}{SUFFIX}"


def names_one_file(source: str) -> bool:
    """torch's suffixes count too, so that such a file gets the message about importing it."""
    return source.partition("?")[0].endswith((SUFFIX, ".pt", ".pth"))


def check_place(place: str) -> None:
    """Refuses, without any request, a place that could never work."""
    service_of(place).check(place)


def warn_if_public(place: str) -> None:
    service_of(place).warn_if_public(place)


def upload(path: Path, url: str) -> bool:
    """Replaces the copy at `url`. Returns whether the file has arrived, as opposed to being queued."""
    service = service_of(url)
    service.warn_if_public(url)
    arrived, version = service.upload(path, url)
    try:
        if version and (replaced := _replaced_by(version, url, path.parent)):
            service.drop(url, replaced)
    except Exception as error:  # The copy itself is safe.
        log.warning("Could not delete the older versions of %s, which use up your quota: %s", url, error)
    return arrived


def _replaced_by(version: str, url: str, folder: Path) -> set[str]:
    """Notes an upload, and returns the earlier ones from `folder` that are no longer the latest or the best.

    Only these may be deleted. Any other version is another run's, and may be the last copy of its model.
    """
    stage_url, _, name = url.rpartition("/")
    with (folder / f".uploads-{_short_hash(stage_url)}").open("a+", errors="replace") as ledger:
        ledger.write(f"\n{name} {version}")
        ledger.seek(0)
        uploads = [line.strip().partition(" ")[::2] for line in ledger]
    return {each for _, each in uploads} - set(dict(uploads).values())


def download(url: str, folder: Path) -> Path:
    """Brings the file at `url` into `folder`, and returns its path. A local file stays where it is."""
    if "://" not in url:
        if not Path(url).expanduser().is_file():
            raise NothingThere(f"There is no checkpoint file at {url}. Check the path.")
        return Path(url).expanduser()
    check_place(url)
    try:
        return service_of(url).download(url, folder)
    except FileNotFoundError as error:
        raise NothingThere(f"There is no checkpoint at {url}. Check the address and your login.") from error
    except InputError as error:
        raise CheckpointError(str(error)) from error
    except Exception as error:  # Each service has errors of its own.
        raise CheckpointError(f"Cannot fetch {url}: {error}. Check the address and your login.") from error


@contextmanager
def _downloaded(url: str, beside: Path | None = None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=beside, ignore_cleanup_errors=True) as scratch:
        yield download(url, Path(scratch))


@contextmanager
def fetched(url: str, beside: Path | None = None) -> Iterator[Checkpoint]:
    """The checkpoint at `url`, downloaded to a temporary folder inside `beside`."""
    with _downloaded(url, beside) as path:
        checkpoint = Checkpoint(path)
        try:
            yield checkpoint
        finally:
            checkpoint.clear()  # Its tensors map the file, which Windows would then not delete.


def first_format(source: str, stages: Iterable[str]) -> int | None:
    """The format in which training began, by the first of `stages` that has a copy at `source`."""
    for url in [source] if names_one_file(source) else [address(source, each, "latest") for each in stages]:
        with suppress(NothingThere), _downloaded(url) as path:
            return first_format_of(read_record(path))
    return None


class Copier:
    """Uploads one file at a time beside training, which it can never stop.

    A newer file for an address takes the place of one that still waits.
    """

    def __init__(self, places: Iterable[str]) -> None:
        self.places = tuple(places)
        for place in self.places:
            check_place(place)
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
                url = address(place, stage, label)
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
                if upload(path, url):
                    _receipt(path, url).write_text(_signature(path))
            except Exception as error:
                log.warning("Could not copy %s to %s: %s. It is tried again later.", path, url, error)


def _receipt(path: Path, url: str) -> Path:
    """Names the file that last reached `url`. Losing it costs only another upload."""
    return path.with_name(f".copied-{_short_hash(url)}")


def _short_hash(url: str) -> str:
    return hashlib.sha256(url.encode()).hexdigest()[:12]


def _signature(path: Path) -> str:
    return f"{path.name} {read_record(path)['tensors_crc32']}"


def _has_arrived(path: Path, url: str) -> bool:
    try:
        return _receipt(path, url).read_text(errors="replace") == _signature(path)
    except OSError:
        return False
    except CheckpointError:
        return True  # A damaged file must not take the place of a whole copy.
