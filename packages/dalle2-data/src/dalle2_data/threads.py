"""Reading in threads, and the open files that threads and worker processes share."""

import os
import pickle
import secrets
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

T = TypeVar("T")
U = TypeVar("U")


def in_parallel(function: Callable[[T], U], items: Iterable[T], threads: int = 16) -> list[U]:
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, items))


def map_ahead(function: Callable[[T], U], items: Iterable[T], workers: int) -> Generator[U, None, None]:
    """`map`, in order, with `workers` threads working a little ahead. `items` may be endless."""
    if workers == 0:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(workers, thread_name_prefix="dalle2-data")
    pending: deque[Future[U]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


class OpenParts(Generic[T]):
    """A cache of recently used parts. Each is opened once for all threads, and again in each process.

    The forked workers of one stream set `notes` to a private folder. The first that needs a part then opens
    it, which may mean downloading and indexing it, and leaves the result there for the others.
    """

    notes: ClassVar[Path | None] = None

    def __init__(self, capacity: int) -> None:
        self.capacity, self._process = capacity, os.getpid()
        self._lock, self._name = threading.Lock(), secrets.token_hex(8)
        self._slots: OrderedDict[int, tuple[threading.Lock, list[T]]] = OrderedDict()

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenParts, (self.capacity,)

    def get(self, part: int, open_part: Callable[[int], T]) -> T:
        if self._process != os.getpid():
            self._inherited = self._slots  # Closing these files would move the parent's place in them.
            self._lock, self._slots, self._process = threading.Lock(), OrderedDict(), os.getpid()
        with self._lock:
            lock, content = self._slots.setdefault(part, (threading.Lock(), []))
            self._slots.move_to_end(part)
            while len(self._slots) > self.capacity:
                if note := self._note(self._slots.popitem(last=False)[0]):
                    note.unlink(missing_ok=True)
        with lock:
            if not content:
                note = self._note(part)
                content.append(_once(note, lambda: open_part(part)) if note else open_part(part))
            return content[0]

    def _note(self, part: int) -> Path | None:
        return self.notes and self.notes / f"{self._name}-{part}"


def _once(note: Path, make: Callable[[], T]) -> T:
    import fcntl

    with note.open("a+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        with suppress(EOFError, OSError):  # It is still empty, or names a copy that has been closed.
            return pickle.load(file)
        made = make()
        file.truncate(0)
        pickle.dump(made, file)
        return made
