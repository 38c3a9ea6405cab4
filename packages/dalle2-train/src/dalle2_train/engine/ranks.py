"""What the processes of one job tell each other. With one process, each of these is a plain call."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from diffusion_core.errors import InputError

T = TypeVar("T")


def on_main(action: Callable[[], T]) -> T:
    """Runs `action` in the main process. Every process gets its result, or its `InputError`."""
    if not _distributed():
        return action()
    outcome: list[Any] = [None, None]
    if dist.get_rank() == 0:
        try:
            outcome[0] = action()
        except InputError as error:
            outcome[1] = error
    dist.broadcast_object_list(outcome, src=0, group=_host_group(), device=torch.device("cpu"))
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]


def largest(*values: float) -> list[float]:
    """Each value's maximum over the processes."""
    return _reduce(list(values), dist.ReduceOp.MAX)


def mean_over_samples(means: Mapping[str, float], count: int) -> dict[str, float]:
    """Joins each process's means over its `count` samples, which may be none, into means over all."""
    parts: list[Any] = [(dict(means), count)]
    if _distributed():
        own, parts = parts[0], [None] * dist.get_world_size()
        dist.all_gather_object(parts, own, group=_host_group())
    parts = [(each, size) for each, size in parts if size]
    total = sum(size for _, size in parts)
    names = parts[0][0] if parts else ()
    return {name: sum(each[name] * size for each, size in parts) / total for name in names}


def total(*values: float) -> list[float]:
    """Each value's sum over the processes."""
    return _reduce(list(values), dist.ReduceOp.SUM)


@torch.no_grad()
def copy_from_main(tensors: Iterable[Tensor], device: torch.device) -> None:
    if _distributed():
        for tensor in tensors:
            message = tensor.to(device).contiguous()
            dist.broadcast(message, src=0)
            tensor.copy_(message)


def _distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


@cache
def _host_group() -> Any:
    """A group on the CPUs, so that agreeing on the time does not wait for a GPU."""
    return None if dist.get_backend() == "gloo" else dist.new_group(backend="gloo")


def _reduce(values: list[float], operation: Any) -> list[float]:
    if not _distributed():
        return values
    message = torch.tensor(values, dtype=torch.float64, device="cpu")
    dist.all_reduce(message, operation, group=_host_group())
    return message.tolist()
