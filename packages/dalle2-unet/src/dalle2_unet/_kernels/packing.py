"""A convolution whose kernel is packed for oneDNN once, and not at every call."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

TensorMap = Callable[[Tensor], Tensor]


def packed(kernel: Tensor, bias: Tensor, shape: Sequence[int], *geometry: object) -> TensorMap:
    """For inputs of that shape. `geometry` is the padding, stride, dilation and number of groups."""
    kernel = torch.ops.mkldnn._reorder_convolution_weight(kernel, *geometry, shape)
    return lambda x: torch.ops.mkldnn._convolution_pointwise(x, kernel, bias, *geometry, "none", [], "")
