"""A convolution whose kernel is packed for oneDNN once, and not at every call."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Convolve = Callable[[Tensor], Tensor]


def packed_convolution(
    kernel: Tensor, bias: Tensor, shape: Sequence[int], padding: int = 0, stride: int = 1, groups: int = 1
) -> Convolve:
    """For fp32 inputs of that `shape`, on a CPU."""
    geometry = (padding, padding), (stride, stride), (1, 1), groups
    packed = torch.ops.mkldnn._reorder_convolution_weight(kernel, *geometry, shape)
    return lambda x: torch.ops.mkldnn._convolution_pointwise(x, packed, bias, *geometry, "none", [], "")
