"""Group norm, modulation and SiLU as one layer."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from diffusion_core.layers import widen


class NormAct(nn.GroupNorm):
    def forward(self, input: Tensor, modulation: Tensor | None = None) -> Tensor:
        """`modulation` is (batch, 2 * width): each item's scale, less one, and then its shift."""
        gain, bias = self.weight[None], self.bias[None]
        if modulation is not None:
            scale, shift = modulation.chunk(2, dim=1)
            gain, bias = torch.addcmul(gain, gain, scale), torch.addcmul(bias + shift, bias, scale)
        gain, bias = (x.to(input.dtype)[..., None, None] for x in (gain, bias))
        if input.is_cpu and not torch.compiler.is_compiling():
            return _CpuNormAct.apply(input, gain, bias, self.num_groups, self.eps)
        # On a GPU, group norm answers channels-first and, under autocast, in fp32.
        normed = F.group_norm(input, self.num_groups, eps=self.eps)
        return F.silu(torch.addcmul(bias, normed.to(input.dtype, memory_format=torch.channels_last), gain))


class _CpuNormAct(torch.autograd.Function):
    """Keeps one feature map for the backward pass where autograd would keep three, and allocates fewer."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, bias: Tensor, groups: int, eps: float) -> Tensor:
        # With few channels in a group, torch's half-precision kernel takes four times as long as fp32.
        wide = widen(x).contiguous(memory_format=torch.channels_last)
        batch, width, positions = *x.shape[:2], x.shape[2] * x.shape[3]
        normed, _, inverse_std = torch.native_group_norm(
            wide, None, None, batch, width, positions, groups, eps
        )
        normed, inverse_std = normed.to(x.dtype), inverse_std.to(x.dtype)
        if not any(ctx.needs_input_grad):
            return F.silu(torch.addcmul(bias, normed, gain, out=normed), inplace=True)
        ctx.save_for_backward(normed, inverse_std, gain, bias)
        return F.silu(torch.addcmul(bias, normed, gain), inplace=True)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        normed, inverse_std, gain, bias = ctx.saved_tensors
        scratch = torch.addcmul(bias, normed, gain)
        grad = torch.ops.aten.silu_backward(grad, scratch)
        grad_gain = torch.mul(grad, normed, out=scratch).sum((2, 3), keepdim=True)
        grad_bias = grad.sum((2, 3), keepdim=True)

        # Normalising takes from the gradient its mean and its part along `normed`, group by group.
        batch, groups = inverse_std.shape
        gain = gain * inverse_std.repeat_interleave(normed.shape[1] // groups, dim=1)[..., None, None]
        sums = (torch.stack((grad_bias, grad_gain)) * gain).view(2, batch, groups, -1)
        means = sums.mean(-1, keepdim=True).div_(-normed[0, 0].numel())
        mean, along = means.expand_as(sums).reshape(2, *gain.shape)
        grad_x = torch.addcmul(mean, normed, along, out=scratch).addcmul_(grad, gain)
        return grad_x, grad_gain, grad_bias, None, None
