"""Running a batch in parts, to bound memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .errors import InputError


def in_chunks(run: Callable[..., Tensor], batch: int, max_batch_size: int | None, **per_item: Any) -> Tensor:
    """Join `run(**slices)` over slices of the `per_item` tensors and lists; `None` passes through."""
    if batch < 1:
        raise InputError("The batch is empty, but should hold at least one item.")
    size = batch if max_batch_size is None else max_batch_size
    if size < 1:
        raise InputError(f"max_batch_size is {size}, but should be at least 1.")
    return torch.cat(
        [
            run(**{name: None if x is None else x[start : start + size] for name, x in per_item.items()})
            for start in range(0, batch, size)
        ]
    )
