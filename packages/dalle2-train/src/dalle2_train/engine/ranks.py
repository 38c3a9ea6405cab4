"""What the processes of one job tell each other. With one process, each of these is a plain call.

Everything but tensors travels between the CPUs through Gloo. Accelerate's own helpers use NCCL, which would
wait for the GPU.
"""

import atexit
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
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
TIMEOUT = timedelta(minutes=30)
# A thread needs a group of its own, because all processes must use each group in the same order.
_HOST_GROUPS = {"usual": TIMEOUT, "background": TIMEOUT, "patient": timedelta(hours=24)}
_SECONDS_FOR_FILES_TO_SHOW = 90
_groups: list[Any] = []


def on_main(action: Callable[[], T]) -> T:
    """Runs `action` in the main process. Every process gets its result, or its `InputError` or `OSError`."""
    return results_of(None if distributed() and dist.get_rank() else action)[0]


def results_of(action: Callable[[], T] | None, background: bool = False) -> list[T]:
    """The same for the actions of all processes that have one."""
    if action and not distributed():
        return [action()]
    own: list[tuple[Any, Exception | None]]
    try:
        own = [(action(), None)] if action else []
    except (InputError, OSError) as error:
        own = [(None, error)]
    outcomes = gather(own, background)
    for _, failure in outcomes:
        if failure is not None:
            raise failure
    return [result for result, _ in outcomes]


def wait() -> None:
    """Waits for the slowest process, after work that is shared out unevenly and may take hours."""
    if distributed():
        dist.all_reduce(torch.zeros(1, device="cpu"), group=_host_groups()["patient"])


def gather(own: list[T], background: bool = False) -> list[T]:
    """The items of all processes, in the order of their ranks."""
    if not distributed():
        return own
    parts: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(parts, own, group=_host_groups()["background" if background else "usual"])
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
    return _start_largest(values)()


class LaggingLargest:
    """`largest` of the values that the call before was given, so that no process waits for another's step.

    The first call returns `first`. A process that is alone gets its own values at once.
    """

    def __init__(self, *first: float) -> None:
        self._pending: Callable[[], list[float]] = lambda: list(first)

    def __call__(self, *values: float) -> list[float]:
        before, self._pending = self._pending, _start_largest(values)
        return before() if distributed() else self._pending()


def _start_largest(values: Sequence[float]) -> Callable[[], list[float]]:
    """Returns the function that waits for the result."""
    if not distributed():
        return lambda: list(values)
    message = torch.tensor(values, dtype=torch.float64, device="cpu")
    work = dist.all_reduce(message, dist.ReduceOp.MAX, group=_host_groups()["usual"], async_op=True)

    def result() -> list[float]:
        work.wait()
        return message.tolist()

    return result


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


def own_group(members: list[list[int]]) -> Any:
    """Makes a group for tensors from each list of ranks, and returns the one that has this process."""
    _groups.append(group := dist.new_subgroups_by_enumeration(members, timeout=TIMEOUT)[0])
    return group


@cache
def _host_groups() -> dict[str, Any]:
    """All are made at the first call, while the processes are still in step."""
    groups = {name: dist.new_group(backend="gloo", timeout=each) for name, each in _HOST_GROUPS.items()}
    _groups.extend(groups.values())
    atexit.register(_destroy, groups)
    return groups


def _destroy(host_groups: dict[str, Any]) -> None:
    """Joins Gloo's threads. One that frees a tensor while Python shuts down would abort the process."""
    host_groups.clear()
    while _groups:
        group = _groups.pop()
        if distributed():
            with suppress(ValueError):  # The user's script may have destroyed all groups, and begun anew.
                dist.destroy_process_group(group)
