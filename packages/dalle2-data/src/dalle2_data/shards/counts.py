"""The number of samples in each shard: from its statistics, from an earlier count, or from another rank."""

import json
import os
import secrets
import threading
import time
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from diffusion_core.versions import check_stamp

from .. import __version__
from ..files.names import is_local, is_pipe
from ..files.storage import Denied, Missing, file_system, read_bytes
from ..store import fingerprint_of
from ..threads import in_parallel

FORMAT_VERSION = 1
"""The version of the statistics files that `write_shards` writes, and of the remembered counts."""
THREADS = 8
# Under these names, fsspec's file systems report something that changes with a file's content.
_VALIDATORS = "ETag", "etag", "Last-Modified", "LastModified", "mtime", "generation", "blob_id"
# A file that is younger could change again within one tick of its file system's clock.
_SECONDS_TO_SETTLE = 2

Together = Callable[[Callable[[int, int], list[Any]]], list[Any]]
"""It calls a function with (rank, world size) in every rank, and joins the results."""
_together: ContextVar[Together | None] = ContextVar("together", default=None)


class ShardCount(NamedTuple):
    samples: int
    checksum: int
    fields: Collection[str] = ()
    is_unreadable: bool = False
    is_sound: bool = True
    """If not, each process reads the shard itself, and so comes to name its problems."""


@contextmanager
def counting(together: Together | None) -> Iterator[None]:
    """Within the block all ranks must open the same data, and they divide its shards for counting."""
    token = _together.set(together)
    try:
        yield
    finally:
        _together.reset(token)


def count_shards(
    urls: Sequence[str], read: Callable[[int], ShardCount], options: object, use_stats: bool
) -> list[ShardCount]:
    """`read` counts a shard by reading it. `options` holds all else that its result depends on, as JSON."""
    cache = _Cache(urls[0], options)

    def count(part: int) -> ShardCount:
        stated = use_stats and _count_from_stats(urls[part])
        return stated or cache.count(urls[part], lambda: read(part))

    def own_share(rank: int, world_size: int) -> list[tuple[object, ShardCount]]:
        parts = range(rank, len(urls), world_size)
        counts = zip(parts, in_parallel(count, parts, THREADS), strict=True)
        return [(_place(urls[part]), counted) for part, counted in counts if counted.is_sound]

    shared = dict(together(own_share)) if (together := _together.get()) else {}
    return in_parallel(
        lambda part: (shared and shared.get(_place(urls[part]))) or count(part), range(len(urls)), THREADS
    )


class _Cache:
    """Each process appends to a file of its own, so counting that is interrupted loses nothing."""

    def __init__(self, first_url: str, options: object) -> None:
        home = os.environ.get("DALLE2_CACHE") or Path(
            os.environ.get("XDG_CACHE_HOME") or "~/.cache", "dalle2"
        )
        data = fingerprint_of(_absolute(first_url).partition("?")[0].rpartition("/")[0])
        self._folder, self._options = Path(os.path.expanduser(home), "shards", data), options  # noqa: PTH111
        self._file, self._lock = self._folder / f"{secrets.token_hex(8)}.jsonl", threading.Lock()

    def count(self, url: str, read: Callable[[], ShardCount]) -> ShardCount:
        if not (version := _version(url)):
            return read()
        key = fingerprint_of(_absolute(url), version, self._options, __version__)
        with self._lock:
            if known := self._known.get(key):
                return known
        if (counted := read()).is_sound:
            record = {"samples": counted.samples, "checksum": counted.checksum, "fields": [*counted.fields]}
            with self._lock, suppress(OSError):  # The home folder may be read-only.
                self._folder.mkdir(parents=True, exist_ok=True)
                with self._file.open("a", encoding="utf-8") as file:
                    print(json.dumps({"format_version": FORMAT_VERSION, "key": key} | record), file=file)
        return counted

    @cached_property
    def _known(self) -> dict[str, ShardCount]:
        known = {}
        with suppress(OSError):
            for line in (line for file in self._folder.iterdir() for line in file.read_bytes().splitlines()):
                with suppress(ValueError, KeyError, TypeError):  # A line may have been cut off.
                    record = json.loads(line)
                    known[record["key"]] = ShardCount(record["samples"], record["checksum"], record["fields"])
        return known


def _absolute(url: str) -> str:
    return Path(url).absolute().as_posix() if is_local(url) else url


def _place(url: str) -> object:
    """Each machine may have its own copy of a local shard. One of another size must not take this count."""
    return url, Path(url).stat().st_size if is_local(url) and Path(url).exists() else None


def _version(url: str) -> tuple[object, ...]:
    """What changes when the shard does; nothing if that is unknown, as for the output of a command."""
    with suppress(Exception):  # Reading the shard meets the same error, and then retries or explains it.
        if is_local(url):
            status = Path(url).stat()
            if time.time() - status.st_mtime > _SECONDS_TO_SETTLE:
                return status.st_size, status.st_mtime_ns, status.st_ctime_ns
        elif not is_pipe(url):
            system, path = file_system(url)
            facts = system.info(path)
            if validators := [str(facts[name]) for name in _VALIDATORS if facts.get(name)]:
                return facts["size"], *validators
    return ()


def _count_from_stats(url: str) -> ShardCount | None:
    """Use the statistics file that img2dataset leaves beside a shard, so that the shard stays unread."""
    if is_pipe(url) or not url.endswith(".tar"):
        return None
    stats_url = f"{url.removesuffix('.tar')}_stats.json"
    try:
        content = read_bytes(stats_url)
    except (Missing, Denied):  # A bucket that may not be listed denies access to what it does not have.
        return None
    try:
        stats = json.loads(content)
        samples = max(0, int(stats["successes"]))
    except (ValueError, KeyError, TypeError, OverflowError):
        return None
    if "packages" in stats:  # Only the files that we write have a version.
        check_stamp(stats, FORMAT_VERSION, stats_url)
    return ShardCount(samples, zlib.crc32(content))
