"""Bytes from local paths, fsspec URLs and `pipe:` commands, with bounded retries."""

import glob
import os
import shutil
import subprocess
import tempfile
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Generic, TypeVar

from diffusion_core.errors import InputError

from .names import base_name, is_litter, is_local, is_pipe, natural_order

T = TypeVar("T")
U = TypeVar("U")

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
            is_denied = isinstance(error, PermissionError) or getattr(error, "status", None) in (401, 403)
            if is_denied or not waits:
                remedy = (
                    "Check the file" if is_local(url) else "Check the address, the access and the network"
                )
                raise (Denied if is_denied else InputError)(
                    f"Cannot read {url}: {error}. {remedy}."
                ) from error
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


class Blob:
    """Random access to a file. A remote one is first copied to a temporary file that has no name."""

    def __init__(self, url: str, known_to_exist: bool = True) -> None:
        self.url, self._lock = url, threading.Lock()
        self._copy = None if is_local(url) else retrying(url, self._download, known_to_exist)

    def __del__(self) -> None:
        if copy := getattr(self, "_copy", None):
            copy.close()

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        if self._copy is None:
            with retrying(self.url, lambda: Path(self.url).open("rb")) as file:
                yield file
        else:
            with self._lock:
                self._copy.seek(0)
                yield self._copy

    def transform(self, copy_into: Callable[[IO[bytes], IO[bytes]], None]) -> None:
        """From now on, serve what `copy_into(content, target)` writes."""
        target = tempfile.TemporaryFile()  # noqa: SIM115
        with self.open() as content:
            copy_into(content, target)
        if self._copy:
            self._copy.close()
        self._copy = target

    def _download(self) -> IO[bytes]:
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            if is_pipe(self.url):
                command = self.url.removeprefix("pipe:")
                subprocess.run(command, shell=True, check=True, stdin=subprocess.DEVNULL, stdout=copy)
            else:
                system, path = _file_system(self.url)
                # Block size 0 streams, which also serves web servers that know no byte ranges.
                block_size = 0 if self.url.startswith("http") else COPY_BYTES
                with system.open(path, "rb", block_size=block_size) as remote:
                    shutil.copyfileobj(remote, copy, COPY_BYTES)
        except BaseException:
            copy.close()
            raise
        return copy


def in_parallel(function: Callable[[T], U], items: Iterable[T], threads: int = 16) -> list[U]:
    pool = ThreadPoolExecutor(threads)
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)


class OpenParts(Generic[T]):
    """The parts used last. Each is opened once however many threads ask, and none crosses processes."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self._process = capacity, os.getpid()
        self._lock = threading.Lock()
        self._slots: OrderedDict[int, tuple[threading.Lock, list[T]]] = OrderedDict()

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenParts, (self.capacity,)

    def get(self, part: int, open_part: Callable[[int], T]) -> T:
        if self._process != os.getpid():
            self._process, self._lock, self._slots = os.getpid(), threading.Lock(), OrderedDict()
        with self._lock:
            lock, content = self._slots.setdefault(part, (threading.Lock(), []))
            self._slots.move_to_end(part)
            while len(self._slots) > self.capacity:
                self._slots.popitem(last=False)
        with lock:
            if not content:
                content.append(open_part(part))
            return content[0]
