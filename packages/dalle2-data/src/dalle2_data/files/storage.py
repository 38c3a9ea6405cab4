"""Finding files and shards, and reading bytes from paths, fsspec URLs and `pipe:` commands, with retries."""

import errno
import glob
import os
import shutil
import stat
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any, TypeVar

from braceexpand import braceexpand

from diffusion_core.errors import InputError
from diffusion_core.files import PathLike

from ..problems import BadSample
from .names import as_url, base_name, is_litter, is_local, is_pipe, is_shard, is_web, natural_order
from .web import diagnose, web_options

T = TypeVar("T")
Data = PathLike | Sequence[PathLike]
Fill = Callable[[IO[bytes]], None]

RETRY_WAITS = (0.5, 1, 2, 4, 8, 16, 30)
LOCAL_WAITS = (0.5, 1, 2, 4)
COPY_BYTES = 8 << 20
MAX_SHARDS = 1_000_000
NOT_A_FILE = "is a pipe, a device or a folder, not a file"


class Missing(InputError):
    """A file does not exist."""


class Denied(InputError):
    """A file may not be read."""


class Damaged(InputError):
    """A file is not as it was written."""


class Unavailable(InputError):
    """A read failed, which says nothing about the file."""


def retrying(url: str, action: Callable[[], T], known_to_exist: bool = False) -> T:
    """Run `action`, and try again: for about a minute if `url` is remote, or briefly if it has gone away.

    Only an answer that there is no such file raises `Missing`.
    """
    waits = list(RETRY_WAITS if not is_local(url) else LOCAL_WAITS if known_to_exist else ())
    while True:
        try:
            return action()
        except (InputError, BadSample):
            raise
        except Exception as error:  # Each file system has error classes of its own.
            failure = diagnose(error)
            if failure.is_missing and not known_to_exist:  # A server that is starting up may deny it.
                raise Missing(f"{url} does not exist. Check the path.") from error
            cause = f"Cannot read {url}: {failure.cause}."
            if failure.is_denied:
                raise Denied(f"{cause} Check your access to it.") from error
            if getattr(error, "errno", None) == errno.ENOSPC:
                raise Unavailable(f"{cause} Free some space, or set TMPDIR to a larger disk.") from error
            if not waits or failure.is_final:
                remedy = "Restore it" if is_local(url) else "Check the address and the network"
                raise Unavailable(f"{cause} {remedy}, and run the command again.") from error
            time.sleep(max(waits.pop(0), failure.asked_wait))


def file_system(url: str) -> tuple[Any, str]:
    """fsspec's file system for `url`, and the path in it."""
    from fsspec.core import url_to_fs

    try:
        return url_to_fs(url, **(web_options(url) if is_web(url) else {}))
    except (ImportError, ValueError) as error:
        raise InputError(
            f"Cannot open {url}: {error}. Check the address and the installed extras."
        ) from error


def find(pattern: str) -> list[str]:
    """The files that match a glob, with 2 before 10."""

    def remote() -> list[str]:
        system, path = file_system(pattern)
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


def find_shards(data: Data) -> list[str]:
    """The shards that a path, folder, glob, brace range, URL or `pipe:` command stands for."""
    places = [as_url(place) for place in ([data] if isinstance(data, str | os.PathLike) else data)]
    shards = []
    for place in places:
        patterns = [place] if _is_literal(place) else expand(place)
        found = [shard for pattern in patterns for shard in _shards_at(pattern)]
        if not is_pipe(place) and any(map(is_pipe, found)):
            raise InputError(f"{place!r} hides a command. One runs only if what you give starts with pipe:.")
        shards += found
    if not shards:
        where = ", ".join(places[:3]) or "an empty list"
        raise InputError(f"Found no .tar shards in {where}. Check the path.")
    return list(dict.fromkeys(shards))


def names_shards(place: str) -> bool:
    """Whether `place` is a shard or a pattern of shards, rather than a folder or a table."""
    if _is_literal(place):
        return Path(place).is_file() and is_shard(place)
    return is_pipe(place) or is_shard(place) or any(sign in place for sign in "*?[{")


def shards_in(folder: str, pattern: str) -> list[str]:
    candidates = find_in(folder, f"{pattern}.[tT]*[rRzZ]")  # The glob leaves out the many images.
    return list(filter(is_shard, candidates))


def _is_literal(place: str) -> bool:
    return is_local(place) and os.path.exists(place)  # noqa: PTH110 (Path.exists raises on long names)


def expand(place: str) -> list[str]:
    try:
        places = list(islice(braceexpand(place, escape=False), MAX_SHARDS + 1))
    except ValueError:
        raise InputError(f"The braces in {place} do not match. Write a range like {{00..99}}.tar.") from None
    if len(places) > MAX_SHARDS:
        raise InputError(f"{place} stands for more than {MAX_SHARDS:,} shards. Narrow the range.")
    return places


def _shards_at(place: str) -> list[str]:
    if _is_literal(place):
        return shards_in(place, "**/*") if Path(place).is_dir() else [place]
    wildcards = "*" if is_web(place) else "*?["  # In a web address a question mark starts the query.
    if not is_pipe(place) and any(sign in place for sign in wildcards):
        return list(filter(is_shard, find(place)))
    if is_local(place):
        raise Missing(f"{place} does not exist. Check the path.")
    return [place] if is_pipe(place) or is_shard(place) else shards_in(place, "**/*")


def open_file(url: str, start_only: bool = False) -> IO[bytes]:
    """For reading pieces of a file, inside `retrying`."""
    if is_local(url):
        if not stat.S_ISREG(Path(url).stat().st_mode):  # Opening a FIFO would wait for a writer.
            raise InputError(f"{url} {NOT_A_FILE}. Remove it, or give a file.")
        return Path(url).open("rb")
    system, path = file_system(url)
    if is_web(url) and not start_only:
        # A server that knows no byte ranges answers with the whole file, which then serves as the copy.
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        with ExitStack() as stack:
            stack.enter_context(copy)
            system.get_file(path, copy, headers=system.kwargs.get("headers", {}) | {"Range": "bytes=0-0"})
            if copy.tell() > 1:
                stack.pop_all()
                copy.seek(0)
                return copy
    return system.open(path, "rb", block_size=1 << 16)


def read_bytes(url: str) -> bytes:
    def read() -> bytes:
        if is_local(url):
            with open_file(url) as file:
                return file.read()
        system, path = file_system(url)
        return system.cat_file(path)

    return retrying(url, read)


def read_file(path: str, limit: int | None = None, was_listed: bool = True) -> bytes:
    """A sample's local file. One that can never be used raises `BadSample`, but a failed read stops all."""

    def read() -> bytes:
        status = os.stat(path)  # noqa: PTH116
        if not stat.S_ISREG(status.st_mode):
            raise BadSample(NOT_A_FILE)
        if limit and status.st_size > limit:
            raise BadSample(f"is larger than {limit >> 20:,} MiB")
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            content = file.read(status.st_size + 1)  # With no size it takes four system calls, not one.
            return content if len(content) == status.st_size else content + file.read()

    return retrying(os.path.normpath(path), read, known_to_exist=was_listed)


def download(url: str, target: IO[bytes]) -> None:
    """Copy a whole remote file into `target`."""
    retrying(url, partial(_download, url, target))


def _download(url: str, target: IO[bytes]) -> None:
    """For a whole remote file or a command's output, inside `retrying`."""
    target.truncate(target.seek(0))  # An earlier attempt may have written a part.
    if is_pipe(url):
        command = url.removeprefix("pipe:")
        subprocess.run(command, shell=True, check=True, stdin=subprocess.DEVNULL, stdout=target)
        return
    system, path = file_system(url)
    if is_web(url):  # One request, which also serves web servers that know no byte ranges.
        system.get_file(path, target)
        return
    with system.open(path, "rb", block_size=COPY_BYTES) as remote:
        shutil.copyfileobj(remote, target, COPY_BYTES)


def _identity(file: IO[bytes]) -> tuple[int, ...]:
    status = os.fstat(file.fileno())
    return status.st_ino, status.st_size, status.st_mtime_ns


class Blob:
    """A remote file is first copied to an unnamed temporary file, which a killed process cannot leave."""

    _copy: IO[bytes] | None = None

    def __init__(self, url: str, known_to_exist: bool = True, fill: Fill | None = None) -> None:
        """With `fill`, the content is what that writes into the temporary file."""
        self.url, self._lock, self._known_to_exist = url, threading.Lock(), known_to_exist
        if fill or not is_local(url):
            self._copy = tempfile.TemporaryFile()  # noqa: SIM115
            retrying(url, partial(fill or partial(_download, url), self._copy), known_to_exist)

    def __del__(self) -> None:
        if self._copy:
            self._copy.close()

    def __getstate__(self) -> tuple[Any, ...]:
        """For another worker, which on Linux can open this process's copy while that is open."""
        if not self._copy:
            return self.url, self._known_to_exist, None, None
        self._copy.flush()
        place = f"/proc/{os.getpid()}/fd/{self._copy.fileno()}"
        return self.url, self._known_to_exist, place, _identity(self._copy)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.url, self._known_to_exist, place, identity = state
        self._lock = threading.Lock()
        if place:
            self._copy = Path(place).open("rb")  # noqa: SIM115
            if _identity(self._copy) != identity:
                raise FileNotFoundError(place)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        if self._copy is None:
            with retrying(self.url, lambda: open_file(self.url), self._known_to_exist) as file:
                self._known_to_exist = True
                try:
                    yield file
                except OSError as error:
                    if error.errno not in (errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ETIMEDOUT):
                        raise
                    raise Unavailable(f"Cannot read {self.url}: {error.strerror}. Restore it.") from error
        else:
            with self._lock:
                self._copy.seek(0)
                yield self._copy
