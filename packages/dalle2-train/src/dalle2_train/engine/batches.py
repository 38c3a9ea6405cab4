"""Moving a call's arguments to the device and cutting them into chunks."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from diffusion_core.errors import InputError

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def to_device(value: Any, device: torch.device) -> Any:
    if isinstance(value, dict):
        return {key: to_device(item, device) for key, item in value.items()}
    if not isinstance(value, Tensor):
        return value
    if device.type == "cuda" and value.device.type == "cpu":
        return value.contiguous().pin_memory().to(device, non_blocking=True)
    return value.to(device)


def batch_size(arguments: Arguments) -> int:
    args, kwargs = arguments
    sizes = {len(value) for value in (*args, *kwargs.values()) if _is_batch(value)}
    if len(sizes) > 1:
        raise InputError(f"The arguments hold batches of {sorted(sizes)} items. Give each the same number.")
    if sizes == {0}:
        raise InputError("The batch is empty. Give at least one item.")
    return sizes.pop() if sizes else 1


def chunks(
    arguments: Arguments, limit: int | None, device: torch.device
) -> Iterator[tuple[float, bool, Arguments]]:
    """Each chunk's share of the batch, whether it is the last, and its arguments on the device."""
    if limit is not None and limit < 1:
        raise InputError(f"max_batch_size is {limit}. Give 1 or more, or None for the whole batch.")
    args, kwargs = arguments
    size = batch_size(arguments)
    for start in range(0, size, limit or size):
        stop = min(start + (limit or size), size)

        def cut(value: Any, items: slice = slice(start, stop)) -> Any:
            return to_device(value[items] if _is_batch(value) else value, device)

        chunk = tuple(map(cut, args)), {key: cut(value) for key, value in kwargs.items()}
        yield (stop - start) / size, stop == size, chunk


def _is_batch(value: Any) -> bool:
    """Tensors and captions are; a sequence of numbers, such as a scale per Unet, is not."""
    if isinstance(value, Tensor):
        return value.ndim > 0
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], str)
