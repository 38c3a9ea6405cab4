"""What a plan needs to know about the machines."""

import os
from typing import NamedTuple

from ...engine.runtime import Runtime

_MOST_WORKERS = 8


class Hardware(NamedTuple):
    processes: int
    gpus: int
    cores: int  # Of this machine.
    neighbours: int = 1  # The number of processes on this machine.

    @classmethod
    def of(cls, runtime: Runtime) -> "Hardware":
        processes = runtime.num_processes
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        # A laptop's GPU is nearer to its cores than to the cards that the larger presets are for.
        gpus = 0 if runtime.device.type in ("cpu", "mps") else processes
        return cls(processes, gpus, cores, int(os.environ.get("LOCAL_WORLD_SIZE", "1")))

    @property
    def workers(self) -> int:
        """Readers per process. Without a GPU the cores are training."""
        return min(_MOST_WORKERS, self.cores // self.neighbours) if self.gpus else 0
