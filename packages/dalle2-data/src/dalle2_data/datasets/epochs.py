"""What the two DataLoader data sets share: a count of epochs, and each worker's share of one."""

import os

import torch
from torch import distributed
from torch.utils.data import get_worker_info

MAX_WORKERS = 128


def this_worker() -> tuple[int, int]:
    info = get_worker_info()
    return (info.id, info.num_workers) if info else (0, 1)


def this_rank() -> tuple[int, int]:
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    if "RANK" in os.environ:
        return int(os.environ["RANK"]), int(os.environ.get("WORLD_SIZE", 1))
    return 0, 1


class EpochCounter:
    """Counts passes in shared memory, because each pass's workers get a fresh copy of the data set."""

    def __init__(self) -> None:
        # A counter for each worker of each worker count: those of one pass agree without a lock.
        self._passes = torch.zeros(
            MAX_WORKERS + 1, MAX_WORKERS, dtype=torch.int32, device="cpu"
        ).share_memory_()

    def set(self, epoch: int) -> None:
        self._passes.fill_(epoch)

    def next(self) -> int:
        worker, workers = this_worker()
        self._passes[workers, worker] += 1
        return int(self._passes[workers, worker]) - 1


def worker_share(start: int, stop: int, batch_size: int) -> tuple[int, int]:
    """This worker's stretch of a rank's positions, cut between batches."""
    worker, workers = this_worker()
    batches = -(-(stop - start) // batch_size)
    first, last = (start + batches * i // workers * batch_size for i in (worker, worker + 1))
    return min(first, stop), min(last, stop)
