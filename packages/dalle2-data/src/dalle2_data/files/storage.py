"""Finding files and shards, and reading bytes from paths, fsspec URLs and `pipe:` commands, with retries."""

import glob
import os
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any, TypeVar

from braceexpand import braceexpand

from diffusion_core.errors import InputError
from diffusion_core.files import PathLike

from .names import as_url, base_name, is_litter, is_local, is_pipe, is_shard, is_web, natural_order

T = TypeVar("T")
Data = PathLike | Sequence[PathLike]
Fill = Callable[[IO[bytes]], None]

RETRY_WAITS = (0.5, 1, 2, 4, 8, 16, 30)
COPY_BYTES = 8 << 20
MAX_SHARDS = 1_000_000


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


def find_shards(data: Data) -> list[str]:
    """The shards that a path, folder, glob, brace range, URL or `pipe:` command stands for."""
    places = [as_url(place) for place in ([data] if isinstance(data, str | os.PathLike) else data)]
    shards = []
    for place in places:
        patterns = [place] if _is_literal(place) else _expand(place)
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


def _expand(place: str) -> list[str]:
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
    target.truncate(target.seek(0))  # An earlier attempt may have written a part.
    if is_pipe(url):
        command = url.removeprefix("pipe:")
        subprocess.run(command, shell=True, check=True, stdin=subprocess.DEVNULL, stdout=target)
        return
    system, path = _file_system(url)
    # Block size 0 streams, which also serves web servers that know no byte ranges.
    with system.open(path, "rb", block_size=0 if is_web(url) else COPY_BYTES) as remote:
        shutil.copyfileobj(remote, target, COPY_BYTES)


class Blob:
    """A remote file is first copied to an unnamed temporary file, which a killed process cannot leave."""

    _copy: IO[bytes] | None = None

    def __init__(self, url: str, known_to_exist: bool = True, fill: Fill | None = None) -> None:
        """With `fill`, the content is what that writes into the temporary file."""
        self.url, self._lock = url, threading.Lock()
        if fill or not is_local(url):
            self._copy = tempfile.TemporaryFile()  # noqa: SIM115
            retrying(url, partial(fill or partial(_download, url), self._copy), known_to_exist)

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
