"""Moving a call's arguments to the device and cutting them into chunks."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diffusion_core.errors import InputError


def to_device(value: Any, device: torch.device) -> Any:
    """Moves a tensor or array, or those in a dict. A copy to a GPU does not wait for its queued work."""
    if isinstance(value, dict):
        return {key: to_device(item, device) for key, item in value.items()}
    if isinstance(value, np.ndarray):
        value = torch.from_numpy(value)
    if not isinstance(value, Tensor):
        return value
    if device.type == "cuda" and value.is_cpu:
        return value.contiguous().pin_memory().to(device, non_blocking=True)
    return value.to(device)


def batch_size(arguments: Iterable[Any]) -> int:
    sizes = {len(value) for value in arguments if _is_batch(value)}
    if len(sizes) > 1:
        raise InputError(f"The arguments hold batches of {sorted(sizes)} items. Give each the same number.")
    if sizes == {0}:
        raise InputError("The batch is empty. Give at least one item.")
    return sizes.pop() if sizes else 1


def chunks(
    args: Sequence[Any], kwargs: Mapping[str, Any], limit: int | None, device: torch.device
) -> Iterator[tuple[list[Any], dict[str, Any], float, bool]]:
    """Each chunk's arguments on `device`, its share of the batch, and whether it is the last."""
    if limit is not None and limit < 1:
        raise InputError(f"max_batch_size is {limit}. Give 1 or more, or None for the whole batch.")
    size = batch_size([*args, *kwargs.values()])
    limit = limit or size

    def cut(value: Any, start: int) -> Any:
        return to_device(value[start : start + limit] if _is_batch(value) else value, device)

    for start in range(0, size, limit):
        inputs = [cut(value, start) for value in args]
        named = {name: cut(value, start) for name, value in kwargs.items()}
        yield inputs, named, min(limit, size - start) / size, start + limit >= size


def _is_batch(value: Any) -> bool:
    """Tensors and lists of captions are batches. A sequence of numbers, such as a scale per Unet, is not."""
    if isinstance(value, Tensor | np.ndarray):
        return value.ndim > 0
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], str)
