"""Whether this process is one of several, and the random choices that they all make alike."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

_coins: list[torch.Generator | None] = [None]


def distributed() -> bool:
    """True once this process has joined at least one other."""
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def coin(probability: float) -> bool:
    """Chooses a branch of a loss. It is tossed on the host, so that branching on it waits for no device."""
    return bool(torch.rand((), generator=_coins[-1], device="cpu") < probability)


@contextmanager
def shared_coins(seed: int) -> Iterator[None]:
    """Inside, several processes toss the same coins. They must, if each holds only a part of the weights."""
    _coins.append(torch.Generator().manual_seed(seed) if distributed() else None)
    try:
        yield
    finally:
        _coins.pop()
