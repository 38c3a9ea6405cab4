"""Bytes from local paths, fsspec URLs and `pipe:` commands, with bounded retries."""

import glob
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TypeVar

from diffusion_core.errors import InputError

from .names import base_name, is_litter, is_local, is_pipe, is_web, natural_order

T = TypeVar("T")

RETRY_WAITS = (0.5, 1, 2, 4, 8, 16, 30)
COPY_BYTES = 8 << 20


class Missing(InputError):
    """A file does not exist."""


class Denied(InputError):
    """A file may not be read."""


def retrying(url: str, action: Callable[[], T], known_to_exist: bool = False) -> T:
    """Run `action`; when `url` is remote, try again for about a minute before giving up."""
    waits = [] if is_local(url) else list(RETRY_WAITS)
    while True:
        try:
            return action()
        except InputError:
            raise
        except Exception as error:  # Each file system has error classes of its own.
            # A server that is starting up may deny that a file exists.
            if isinstance(error, FileNotFoundError | NotADirectoryError) and not (known_to_exist and waits):
                raise Missing(f"{url} does not exist. Check the path.") from error
            remedy = "Check the file" if is_local(url) else "Check the address, the access and the network"
            message = f"Cannot read {url}: {error}. {remedy}."
            if isinstance(error, PermissionError) or getattr(error, "status", None) in (401, 403):
                raise Denied(message) from error
            if not waits:
                raise InputError(message) from error
            time.sleep(waits.pop(0))


def _file_system(url: str) -> tuple[Any, str]:
    from fsspec.core import url_to_fs

    try:
        return url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise InputError(
            f"Cannot open {url}: {error}. For s3:// and http(s)://, pip install s3fs."
        ) from error


def find(pattern: str) -> list[str]:
    """The files that match a glob, with 2 before 10."""

    def remote() -> list[str]:
        system, path = _file_system(pattern)
        system.invalidate_cache()
        return [system.unstrip_protocol(found) for found in system.glob(path)]

    if is_local(pattern):
        urls = [Path(path).as_posix() for path in glob.glob(pattern, recursive=True)]  # noqa: PTH207
    else:
        urls = retrying(pattern, remote)
    return sorted((url for url in urls if not is_litter(base_name(url))), key=natural_order)


def find_in(folder: str, pattern: str) -> list[str]:
    """The files in `folder` that match `pattern`; none if the folder is missing."""
    try:
        return find(f"{glob.escape(folder) if is_local(folder) else folder}/{pattern}")
    except Missing:
        return []


def open_file(url: str) -> IO[bytes]:
    """For reading a small piece, such as a header, inside `retrying`."""
    if is_local(url):
        return Path(url).open("rb")
    system, path = _file_system(url)
    return system.open(path, "rb", block_size=1 << 16)


def read_bytes(url: str) -> bytes:
    def read() -> bytes:
        if is_local(url):
            return Path(url).read_bytes()
        system, path = _file_system(url)
        return system.cat_file(path)

    return retrying(url, read)


def _download(url: str, target: IO[bytes]) -> None:
    """For a whole remote file or a command's output, inside `retrying`."""
    if is_pipe(url):
        subprocess.run(
            url.removeprefix("pipe:"), shell=True, check=True, stdin=subprocess.DEVNULL, stdout=target
        )
        return
    system, path = _file_system(url)
    # Block size 0 streams, which also serves web servers that know no byte ranges.
    with system.open(path, "rb", block_size=0 if is_web(url) else COPY_BYTES) as remote:
        shutil.copyfileobj(remote, target, COPY_BYTES)


class Blob:
    """A remote file is first copied to an unnamed temporary file, which a killed process cannot leave."""

    def __init__(self, url: str, known_to_exist: bool = True) -> None:
        self.url, self._lock = url, threading.Lock()
        self._copy: IO[bytes] | None = None
        if not is_local(url):
            retrying(url, lambda: self.replace(lambda target: _download(url, target)), known_to_exist)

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
