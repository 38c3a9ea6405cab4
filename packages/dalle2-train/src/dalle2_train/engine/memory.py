"""How much memory there is, and how much of it a model's training state takes."""

import math
import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from .config import EngineConfig

if TYPE_CHECKING:
    from torch import nn

_CGROUP_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"
_BYTES = 4
_STATE_COPIES = {"adamw": 3, "muon": 2}  # The gradient and the optimizer's moments.


def host_memory() -> float:
    """In bytes. A container may be allowed less than its machine has."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf]
    for file in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):  # Without a limit, it holds "max".
            sizes.append(int(Path(file).read_text()))
    return min(sizes)


def state_bytes(module: "nn.Module", config: EngineConfig | None, shards: int = 1) -> float:
    """Of one process: the weights and, given a `config`, their gradients, moments and EMA.

    Beside its shards, a process holds the whole weights whenever it validates.
    """
    weights = sum(weight.numel() for weight in module.parameters())
    trained = sum(weight.numel() for weight in module.parameters() if weight.requires_grad)
    copies = _STATE_COPIES[config.optimizer] + config.use_ema if config else 0
    return _BYTES * ((weights + trained * copies) / shards + weights * (shards > 1))
