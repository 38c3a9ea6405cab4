"""One process's part in reading a data set."""

import math
from dataclasses import dataclass
from itertools import pairwise

from diffusion_core.errors import InputError

from .order import Spans


@dataclass(frozen=True)
class Share:
    batch_size: int = 1
    rank: int = 0
    world_size: int = 1
    workers: int = 0
    seed: int = 0

    def __post_init__(self) -> None:
        for name, least in {"batch_size": 1, "workers": 0, "seed": 0}.items():
            if getattr(self, name) < least:
                raise InputError(f"{name} is {getattr(self, name)}, but must be at least {least}.")
        if not 0 <= self.rank < self.world_size:
            raise InputError(
                f"rank is {self.rank}, but must be at least 0 and below world_size ({self.world_size})."
            )

    @property
    def step_size(self) -> int:
        """The samples in one batch of every rank."""
        return self.batch_size * self.world_size

    def batches(self, count: int) -> Spans:
        """This rank's batches in a pass over `count` positions. All ranks get the same number if possible."""
        start, stop = count * self.rank // self.world_size, count * (self.rank + 1) // self.world_size
        batches = min(math.ceil(count / self.step_size), stop - start)
        # A rank with one sample fewer shortens an earlier batch, so that its last batch is not empty.
        starts = [min(start + i * self.batch_size, stop - (batches - i)) for i in range(batches)]
        return list(pairwise([*starts, stop]))
