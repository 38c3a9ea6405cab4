"""What the two DataLoader data sets share: a count of epochs, and each worker's share of one."""

import os

import torch
import torch.distributed as dist
from torch.utils.data import get_worker_info

from diffusion_core.ranks import distributed

MAX_WORKERS = 128


def this_worker() -> tuple[int, int]:
    info = get_worker_info()
    return (info.id, info.num_workers) if info else (0, 1)


def this_rank() -> tuple[int, int]:
    if distributed():
        return dist.get_rank(), dist.get_world_size()
    if "RANK" in os.environ:
        return int(os.environ["RANK"]), int(os.environ.get("WORLD_SIZE", 1))
    return 0, 1


class EpochCounter:
    """Counts passes in shared memory, because each pass's workers get a fresh copy of the data set."""

    def __init__(self) -> None:
        # A counter for each worker of each worker count: those of one pass agree without a lock.
        self._passes = torch.zeros(MAX_WORKERS + 1, MAX_WORKERS, dtype=torch.int32, device="cpu")
        self._passes.share_memory_()

    def set(self, epoch: int) -> None:
        self._passes.fill_(epoch)

    def next(self) -> int:
        worker, workers = this_worker()
        self._passes[workers, worker] += 1
        return int(self._passes[workers, worker]) - 1


def worker_share(batches: int) -> slice:
    """This worker's stretch of a rank's batches."""
    worker, workers = this_worker()
    return slice(batches * worker // workers, batches * (worker + 1) // workers)
