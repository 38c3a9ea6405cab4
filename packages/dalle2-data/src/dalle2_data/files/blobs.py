"""Random access to a whole file, wherever it lies."""

import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO

from .names import is_local
from .storage import download, open_file, retrying


class Blob:
    """A remote file is first copied to an unnamed temporary file, which a killed process cannot leave."""

    def __init__(self, url: str, known_to_exist: bool = True) -> None:
        self.url, self._lock = url, threading.Lock()
        self._copy: IO[bytes] | None = None
        if not is_local(url):
            retrying(url, lambda: self.replace(lambda target: download(url, target)), known_to_exist)

    def __del__(self) -> None:
        if self._copy:
            self._copy.close()

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        if self._copy is None:
            with retrying(self.url, lambda: open_file(self.url)) as file:
                yield file
        else:
            with self._lock:
                self._copy.seek(0)
                yield self._copy

    def replace(self, write: Callable[[IO[bytes]], None]) -> None:
        """From now on, serve what `write` puts into the file that it is given."""
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            write(copy)
        except BaseException:
            copy.close()
            raise
        if self._copy:
            self._copy.close()
        self._copy = copy
