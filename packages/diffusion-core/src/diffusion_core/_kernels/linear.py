"""A linear map that takes the faster of torch's two CPU matrix products."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import onednn_applies

# In fp32 torch multiplies with MKL, which leaves AVX-512 unused on AMD processors; oneDNN uses it on all.
# With AVX2, oneDNN is ahead only for few rows, as in a step of the prior's sampling.
_MOST_ROWS = {"AVX512": math.inf, "AVX2": 128}.get(torch.backends.cpu.get_cpu_capability(), 0)
# Below this many multiplications, the cost of calling oneDNN outweighs its speed.
_SMALLEST_PRODUCT = 2**22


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
    if onednn_applies(x, weight, bias) and _onednn_gains(x, weight):
        product = _OneDnnLinear.apply if torch.is_grad_enabled() else _onednn_product
        return product(x.reshape(-1, x.shape[-1]), weight, bias).view(*x.shape[:-1], -1)
    return F.linear(x, weight, bias)


def _onednn_gains(x: Tensor, weight: Tensor) -> bool:
    return x.numel() * len(weight) >= _SMALLEST_PRODUCT and x.shape[:-1].numel() <= _MOST_ROWS
