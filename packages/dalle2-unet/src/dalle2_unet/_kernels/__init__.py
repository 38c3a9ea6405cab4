"""Faster forms of a Unet's layers on a CPU. Each falls back to plain torch where it does not apply."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

TensorMap = Callable[[Tensor], Tensor]


def channels_last(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """`x` in the layout that convolves fastest. Torch's own conversion fails under `vmap`."""
    pixels = x.permute(0, 2, 3, 1).to(dtype=dtype, memory_format=torch.contiguous_format)
    return pixels.contiguous().permute(0, 3, 1, 2)


def packed(kernel: Tensor, bias: Tensor, shape: Sequence[int], *geometry: object) -> TensorMap:
    """A convolution for inputs of `shape`, packed once. `geometry` is padding, stride, dilation, groups."""
    kernel = torch.ops.mkldnn._reorder_convolution_weight(kernel, *geometry, shape)
    return lambda x: torch.ops.mkldnn._convolution_pointwise(x, kernel, bias, *geometry, "none", [], "")
