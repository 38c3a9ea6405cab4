"""Running a sequence of jobs in the worker processes of torch's `DataLoader`.

The workers are forked, so they inherit the opened data and the tokenizer, and a script needs no main guard.
"""

import gc
import os
import shutil
import signal
import tempfile
import threading
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from diffusion_core.errors import InputError

from ..problems import Call, Problems
from ..threads import OpenParts

T = TypeVar("T")

PREFETCH = 2  # Results that each worker has ready.
_SECONDS_BETWEEN_LOOKS = 0.05
_LARGE_BLOCK = 31 << 20


class _Result(NamedTuple):
    value: Any
    error: Exception | None  # The DataLoader would turn its message into a traceback.
    problems: list[Call]
    warnings: list[tuple[str, type[Warning]]]


def in_processes(
    jobs: Iterable[Callable[[], T]], workers: int, problems: Problems, pin_memory: bool
) -> Generator[T, None, None]:
    """The jobs' results, in order. Every worker goes through its own copy of `jobs`, which may be endless.

    The workers' warnings, and what they record in `problems`, arrive in this process.
    """
    warned = set()
    with tempfile.TemporaryDirectory(prefix="dalle2-data-", ignore_cleanup_errors=True) as notes:
        loader = DataLoader(
            _Jobs(jobs, problems, Path(notes)),
            batch_size=None,
            num_workers=workers,
            collate_fn=lambda result: result,
            pin_memory=pin_memory,
            prefetch_factor=PREFETCH,
            multiprocessing_context="fork",
            generator=torch.Generator(),  # Else it would draw from the global one.
        )
        for result in _started(loader):
            for message, category in result.warnings:  # In torch 2.6, pinning turns each pair into a list.
                if (message, category) not in warned:
                    warned.add((message, category))
                    warnings.warn(message, category, stacklevel=2)
            problems.replay(result.problems)
            if result.error:
                raise result.error
            yield result.value


def _started(loader: DataLoader) -> Iterator[_Result]:
    """The workers begin with the stop signals blocked.

    A terminal, torchrun and Slurm send those to all processes, and training needs its workers to save.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP})
    try:
        return iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class _Jobs(IterableDataset):
    def __init__(self, jobs: Iterable[Callable[[], Any]], problems: Problems, notes: Path) -> None:
        self._jobs, self._problems, self._notes, self._parent = jobs, problems, notes, os.getpid()

    def __iter__(self) -> Iterator[_Result]:
        worker = get_worker_info()
        assert worker
        threading.Thread(target=self._end_with_parent, daemon=True).start()
        gc.freeze()  # A collection would copy every page of the parent's objects.
        # Once it has freed a large block, glibc keeps twice that much, and a batch need not fault it in anew.
        bytes(_LARGE_BLOCK)
        OpenParts.notes = self._notes
        problems, caught = self._problems.journal(), deque[tuple[str, type[Warning]]]()
        warnings.showwarning = lambda message, category, *_, **__: caught.append((str(message), category))
        for job in islice(self._jobs, worker.id, None, worker.num_workers):
            value = error = None
            try:
                value = job()
            except (InputError, OSError) as failure:
                error = failure
            yield _Result(value, error, _drained(problems), _drained(caught))

    def _end_with_parent(self) -> None:
        """A worker that outlived a killed run would keep its GPU's memory and its folder's lock."""
        while os.getppid() == self._parent:
            sent = signal.sigtimedwait({signal.SIGTERM}, _SECONDS_BETWEEN_LOOKS)
            if sent and sent.si_pid == self._parent:
                os._exit(0)
        shutil.rmtree(self._notes, ignore_errors=True)
        os._exit(0)


def _drained(queue: deque[T]) -> list[T]:
    return [queue.popleft() for _ in range(len(queue))]
