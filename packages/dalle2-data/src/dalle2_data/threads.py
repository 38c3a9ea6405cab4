"""Reading in threads, which suffice because waiting for files and decoding release the GIL."""

import os
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, TypeVar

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
    """A cache of recently used parts. Each is opened once for all threads, and again in each process."""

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
