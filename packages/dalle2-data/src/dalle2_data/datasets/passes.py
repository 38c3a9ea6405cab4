"""Passes over a data set inside a torch DataLoader, shared among its workers and the ranks."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch.utils.data import get_worker_info

from ..batches.loading import Loader
from ..batches.order import Order, Share, Spans
from ..batches.stream import with_stand_ins
from ..store import Sample

T = TypeVar("T")

MAX_WORKERS = 128


class Passes:
    """Counts passes in shared memory, because the workers of each pass get a fresh copy of the data set."""

    _loader: Loader

    def __init__(self, share: Share) -> None:
        self._share = share
        # Each worker has its own counter for each number of workers, so that they agree without a lock.
        self._passes = torch.zeros(MAX_WORKERS + 1, MAX_WORKERS, dtype=torch.int32, device="cpu")
        self._passes.share_memory_()

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the next pass, for example when resuming. Otherwise it goes up by itself."""
        self._passes.fill_(epoch)

    def _begin(self, batches: int) -> tuple[int, slice]:
        """Count a pass, and return its epoch and this worker's part of the rank's `batches`."""
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        epoch = int(self._passes[workers, worker])
        self._passes[workers, worker] += 1
        return epoch, slice(batches * worker // workers, batches * (worker + 1) // workers)

    def _read(
        self, prepare: Callable[[Sample], T], order: Order, spans: Spans, seed: Sequence[int] | None
    ) -> Iterator[T]:
        """The usable samples at `spans`. Given a `seed`, several ranks replace bad ones as in a `Stream`."""
        load, start = partial(self._loader.prepare_each, prepare=prepare), spans[0][0]
        if seed is None or self._share.world_size == 1:
            return filter(None, load(order.rows(spans)))
        nearby, random = order.windows[order.window_at(start)], np.random.default_rng([*seed, start])
        return with_stand_ins(self._loader.store, load, order.rows(spans), nearby, order.blocks, random)
