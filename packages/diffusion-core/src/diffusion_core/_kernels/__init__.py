"""A faster linear map on a CPU, and the conditions under which a kernel may replace torch's own layer."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._C._functorch import is_legacy_batchedtensor
from torch.autograd import forward_ad

from .kept import TensorMap as TensorMap
from .kept import keeper_of

_ORDINARY = Tensor, nn.Parameter
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
# In fp32 torch multiplies with MKL, which leaves AVX-512 unused on AMD processors; oneDNN uses it on all.
# With AVX2, oneDNN is ahead only for few rows, as in a step of the prior's sampling.
_MOST_ROWS = {"AVX512": math.inf, "AVX2": 128}.get(torch.backends.cpu.get_cpu_capability(), 0)
# Below this many multiplications, the cost of calling oneDNN outweighs its speed.
_SMALLEST_PRODUCT = 2**22
# Packing a weight takes a good part of a product's time only where there are few rows.
_MOST_ROWS_FOR_KEEPING = 64


def kernels_apply(*tensors: Tensor | None) -> bool:
    """Whether these are ordinary CPU tensors, and nothing traces or transforms the operations on them."""
    if (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()  # A mode such as make_fx or a FLOP counter.
        or forward_ad._current_level >= 0
    ):
        return False
    for x in tensors:  # This runs for every layer, where a generator's overhead would show.
        if x is not None and (type(x) not in _ORDINARY or not x.is_cpu or is_legacy_batchedtensor(x)):
            return False
    return True


def onednn_applies(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether the kernels apply, the work is in fp32, and oneDNN is present and switched on."""
    return (
        kernels_apply(x, weight, bias)
        and _HAS_ONEDNN
        and x.dtype == weight.dtype == torch.float32
        and torch._C._get_mkldnn_enabled()
        and not torch.is_autocast_enabled("cpu")
    )


def packed(kernel: Tensor, bias: Tensor | None, shape: Sequence[int], *geometry: object) -> TensorMap:
    """A convolution for inputs of `shape`, packed once. `geometry` is padding, stride, dilation, groups."""
    kernel = torch.ops.mkldnn._reorder_convolution_weight(kernel, *geometry, shape)
    bias = None if bias is None else bias.clone()
    return lambda x: torch.ops.mkldnn._convolution_pointwise(x, kernel, bias, *geometry, "none", [], "")


def _onednn_product(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`rows @ weight.T + bias` for two-dimensional `rows`."""
    if not weight.T.is_contiguous():
        weight = weight.contiguous()  # Gaps in it would send oneDNN to a kernel hundreds of times slower.
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return _onednn_product(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        rows, weight = ctx.saved_tensors
        wants_rows, wants_weight, wants_bias = ctx.needs_input_grad
        grad = grad.contiguous()
        grad_weight = None
        if wants_weight:
            # The first operand is copied to transpose it, so the narrower one goes first.
            narrow_output = grad.shape[1] <= rows.shape[1]
            grad_weight = linear(grad.T, rows.T) if narrow_output else linear(rows.T, grad.T).T
        grad_rows = linear(grad, weight.T) if wants_rows else None
        return grad_rows, grad_weight, grad.sum(0) if wants_bias else None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, up to rounding."""
    large = onednn_applies(x, weight, bias) and x.numel() * weight.shape[0] >= _SMALLEST_PRODUCT
    if not large or x.shape[:-1].numel() > _MOST_ROWS:
        return F.linear(x, weight, bias)
    product = _OneDnnLinear.apply if torch.is_grad_enabled() else _onednn_product
    return product(x.reshape(-1, x.shape[-1]), weight, bias).view(*x.shape[:-1], -1)


def kept_linear(layer: nn.Linear, x: Tensor) -> Tensor:
    """The same, by a weight that stays packed for sampling. oneDNN takes the rows as a row of pixels."""
    weight, bias = layer.weight, layer.bias
    if onednn_applies(x, weight, bias) and (kept := keeper_of(layer)):
        rows, (width_out, width_in) = x.shape[:-1].numel(), weight.shape
        if rows <= min(_MOST_ROWS, _MOST_ROWS_FOR_KEEPING) and x.numel() * width_out >= _SMALLEST_PRODUCT:
            shape, geometry = (1, width_in, 1, rows), ((0, 0), (1, 1), (1, 1), 1)
            prepare = partial(packed, weight[..., None, None], bias, shape, *geometry)
            if form := kept.form(layer, rows, weight.nbytes, prepare):
                pixels = form(x.contiguous().view(1, 1, rows, width_in).permute(0, 3, 1, 2))
                return pixels.permute(0, 2, 3, 1).reshape(*x.shape[:-1], width_out)
    return linear(x, weight, bias)
