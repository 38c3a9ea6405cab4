"""What the processes of one job tell each other. With one process, each of these is a plain call.

Everything but tensors travels between the CPUs through Gloo. Accelerate's own helpers use NCCL, which would
wait for the GPU and give up after ten minutes.
"""

import atexit
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from diffusion_core.errors import InputError
from diffusion_core.ranks import distributed

T = TypeVar("T")

# A process that dies is noticed at once. These bound the wait for one whose machine has gone silent.
_TIMEOUT, _LONG_TIMEOUT = timedelta(minutes=30), timedelta(hours=24)
_SECONDS_FOR_FILES_TO_SHOW = 90


def on_main(action: Callable[[], T]) -> T:
    """Runs `action` in the main process. Every process gets its result, or its `InputError` or `OSError`."""
    if not distributed():
        return action()
    own: list[tuple[Any, Exception | None]]
    try:
        own = [(action(), None)] if dist.get_rank() == 0 else []
    except (InputError, OSError) as error:
        own = [(None, error)]
    ((result, failure),) = gather(own)
    if failure is not None:
        raise failure
    return result


def wait() -> None:
    """Waits for the slowest process, after work that is shared out unevenly and may take hours."""
    if distributed():
        dist.all_reduce(torch.zeros(1, device="cpu"), group=_host_groups()[_LONG_TIMEOUT])


def gather(own: list[T]) -> list[T]:
    """The items of all processes, in the order of their ranks."""
    if not distributed():
        return own
    parts: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(parts, own, group=_host_groups()[_TIMEOUT])
    return [item for part in parts for item in part]


def see_files(folder: Path, written: Iterable[Path]) -> None:
    """Waits until every process sees the files that any has written. Network file systems can lag."""
    if not distributed():
        return
    names = set(gather([str(path.relative_to(folder)) for path in written]))
    deadline = time.monotonic() + _SECONDS_FOR_FILES_TO_SHOW
    while (
        unseen := [name for name in names if not (folder / name).exists()]
    ) and time.monotonic() < deadline:
        time.sleep(1)
    if unseen := gather(unseen):
        raise InputError(
            f"Not every machine sees {folder / min(unseen)}. Give --out a folder that they share."
        )


def largest(*values: float) -> list[float]:
    """Each value's maximum over the processes."""
    if not distributed():
        return list(values)
    message = torch.tensor(values, dtype=torch.float64, device="cpu")
    dist.all_reduce(message, dist.ReduceOp.MAX, group=_host_groups()[_TIMEOUT])
    return message.tolist()


def mean_over_samples(means: Mapping[str, float], count: int) -> dict[str, float]:
    """Joins each process's means over its `count` samples, which may be none, into means over all."""
    parts = gather([(dict(means), count)] if count else [])
    samples = sum(size for _, size in parts)
    names = parts[0][0] if parts else ()
    return {name: sum(each[name] * size for each, size in parts) / samples for name in names}


@torch.no_grad()
def copy_from_main(tensors: Iterable[Tensor], device: torch.device) -> None:
    if distributed():
        for tensor in tensors:
            message = tensor.to(device).contiguous()
            dist.broadcast(message, src=0)
            tensor.copy_(message)


@cache
def _host_groups() -> dict[timedelta, Any]:
    """Both are made at the first call, while the processes are still in step."""
    groups = {each: dist.new_group(backend="gloo", timeout=each) for each in (_TIMEOUT, _LONG_TIMEOUT)}
    atexit.register(_destroy, groups)
    return groups


def _destroy(groups: dict[timedelta, Any]) -> None:
    """Joins Gloo's threads. One that frees a tensor while Python shuts down would abort the process."""
    while groups:
        _, group = groups.popitem()
        if distributed():
            with suppress(ValueError):  # The user's script may have destroyed all groups, and begun anew.
                dist.destroy_process_group(group)
