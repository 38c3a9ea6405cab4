"""Group norm, a gain and bias for each item, and SiLU as one operation."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from diffusion_core._kernels import kernels_apply
from diffusion_core.layers import widen

from . import channels_last


def norm_act(x: Tensor, gain: Tensor, bias: Tensor, groups: int, eps: float) -> Tensor:
    """`gain` and `bias` are (batch or 1, channels, 1, 1)."""
    if not kernels_apply(x, gain, bias):
        return _plain(x, gain, bias, groups, eps)
    if not torch.is_grad_enabled():
        normed, _ = _normalize(x, groups, eps)
        return F.silu(torch.addcmul(bias, normed, gain, out=normed), inplace=True)
    return _Fused.apply(_Link.apply(x), gain, bias, x.detach(), groups, eps)


def _plain(x: Tensor, gain: Tensor, bias: Tensor, groups: int, eps: float) -> Tensor:
    # On a GPU, group norm answers channels-first and, under autocast, in fp32.
    normed = channels_last(F.group_norm(x, groups, eps=eps), x.dtype)
    return F.silu(torch.addcmul(bias, normed, gain))


def _normalize(x: Tensor, groups: int, eps: float) -> tuple[Tensor, Tensor]:
    """The normalized `x`, and its inverse standard deviations as (batch, groups)."""
    # With few channels in a group, torch's half-precision kernel takes four times as long as fp32.
    wide = widen(x).contiguous(memory_format=torch.channels_last)
    batch, width, positions = *x.shape[:2], x.shape[2] * x.shape[3]
    normed, _, inverse_std = torch.native_group_norm(wide, None, None, batch, width, positions, groups, eps)
    return normed.to(x.dtype), inverse_std.to(x.dtype)


class _Link(torch.autograd.Function):
    """Zeros that take no memory and pass their gradient on to `x`, so that `x` itself can be freed."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.new_zeros(()).expand_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class _Fused(torch.autograd.Function):
    """Keeps one feature map for the backward pass where autograd would keep three, and allocates fewer."""

    @staticmethod
    def forward(
        ctx: Any, link: Tensor, gain: Tensor, bias: Tensor, x: Tensor, groups: int, eps: float
    ) -> Tensor:
        normed, inverse_std = _normalize(x, groups, eps)
        ctx.save_for_backward(link, gain, bias, normed, inverse_std)
        ctx.eps = eps
        return F.silu(torch.addcmul(bias, normed, gain), inplace=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        link, gain, bias, normed, inverse_std = ctx.saved_tensors
        batch, groups = inverse_std.shape
        inverse_std = inverse_std.repeat_interleave(normed.shape[1] // groups, dim=1)[..., None, None]
        if torch.is_grad_enabled() or not kernels_apply(grad):
            # This gradient will be differentiated or batched. The mean of `x` is lost, but has no effect.
            x = link + normed / inverse_std
            pullback = torch.func.vjp(partial(_plain, groups=groups, eps=ctx.eps), x, gain, bias)[1]
            return *pullback(grad), None, None, None

        scratch = torch.addcmul(bias, normed, gain)
        grad = torch.ops.aten.silu_backward(grad, scratch)
        grad_gain = torch.mul(grad, normed, out=scratch).sum((2, 3), keepdim=True)
        grad_bias = grad.sum((2, 3), keepdim=True)

        # Normalizing removes from the gradient its mean and its part along `normed`, group by group.
        gain = gain * inverse_std
        sums = (torch.stack((grad_bias, grad_gain)) * gain).view(2, batch, groups, -1)
        means = sums.mean(-1, keepdim=True).div_(-normed[0, 0].numel())
        mean, along = means.expand_as(sums).reshape(2, *gain.shape)
        grad_x = torch.addcmul(mean, normed, along, out=scratch).addcmul_(grad, gain)
        return grad_x, grad_gain, grad_bias, None, None, None
