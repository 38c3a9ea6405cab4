"""Passes over a data set inside a torch DataLoader, shared among its workers and the ranks."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import get_worker_info

from diffusion_core.ranks import distributed

from ..batches.loading import Loader
from ..batches.order import Order, Spans
from ..batches.stream import with_stand_ins
from ..store import Sample

T = TypeVar("T")

MAX_WORKERS = 128


def this_rank() -> tuple[int, int]:
    if distributed():
        return dist.get_rank(), dist.get_world_size()
    if "RANK" in os.environ:
        return int(os.environ["RANK"]), int(os.environ.get("WORLD_SIZE", 1))
    return 0, 1


class EpochCounter:
    """Counts passes in shared memory, because the workers of each pass get a fresh copy of the data set."""

    def __init__(self) -> None:
        # Each worker has its own counter for each number of workers, so that they agree without a lock.
        self._passes = torch.zeros(MAX_WORKERS + 1, MAX_WORKERS, dtype=torch.int32, device="cpu")
        self._passes.share_memory_()

    def set(self, epoch: int) -> None:
        self._passes.fill_(epoch)

    def next(self) -> int:
        worker, workers = _this_worker()
        self._passes[workers, worker] += 1
        return int(self._passes[workers, worker]) - 1


def worker_share(batches: int) -> slice:
    """This worker's part of a rank's batches."""
    worker, workers = _this_worker()
    return slice(batches * worker // workers, batches * (worker + 1) // workers)


def read_spans(
    loader: Loader, prepare: Callable[[Sample], T], order: Order, spans: Spans, seed: Sequence[int] | None
) -> Iterator[T]:
    """The usable samples at these positions. With a `seed`, bad ones are replaced as in a `Stream`."""
    load, rows, start = partial(loader.prepare_each, prepare=prepare), order.rows(spans), spans[0][0]
    if seed is None:
        return filter(None, load(rows))
    nearby, random = order.windows[order.window_at(start)], np.random.default_rng([*seed, start])
    return with_stand_ins(loader.store, load, rows, nearby, order.blocks, random)


def _this_worker() -> tuple[int, int]:
    info = get_worker_info()
    return (info.id, info.num_workers) if info else (0, 1)
