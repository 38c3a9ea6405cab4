"""Faster forms of a Unet's layers on a CPU. Each falls back to plain torch where it does not apply."""

import torch
from torch import Tensor


def channels_last(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """`x` in the layout that convolves fastest. Torch's own conversion fails under `vmap`."""
    pixels = x.permute(0, 2, 3, 1).to(dtype=dtype, memory_format=torch.contiguous_format)
    return pixels.contiguous().permute(0, 3, 1, 2)
