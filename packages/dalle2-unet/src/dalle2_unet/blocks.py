"""A Unet's layers: attention, which adds its own residual, convolutions, blocks and resampling."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from diffusion_core._kernels import TensorMap
from diffusion_core.errors import ConfigError
from diffusion_core.layers import COSINE_SCALE, GainNorm, Linear, SelfAttention

from ._kernels import channels_last
from ._kernels.convolution import convolve
from ._kernels.norm import norm_act
from .conditioning import Context
from .config.unet import COMBINER_GROUPS, UnetConfig

CROSS_HEADS = 8
CROSS_DIM_HEAD = 64


def _to_tokens(x: Tensor) -> Tensor:
    """(batch, width, h, w) -> (batch, h * w, width): a view, since feature maps are channels-last."""
    return x.permute(0, 2, 3, 1).flatten(1, 2)


def _add_tokens(x: Tensor, tokens: Tensor) -> Tensor:
    return x + tokens.unflatten(1, x.shape[2:]).permute(0, 3, 1, 2)


def _is_bare(layer: nn.Module) -> bool:
    """Whether calling the layer only multiplies by its weight, with no adapter, hook or quantization."""
    hooks = layer._forward_pre_hooks, layer._forward_hooks, layer._backward_pre_hooks, layer._backward_hooks
    unchanged = type(layer) is Linear and "forward" not in layer.__dict__ and not any(hooks)
    return unchanged and type(layer.weight) in (Tensor, nn.Parameter)


class SpatialSelfAttention(nn.Module):
    def __init__(self, config: UnetConfig, width: int) -> None:
        super().__init__()
        cosine = config.cosine_sim_self_attn
        scale = config.self_attn_scale or (COSINE_SCALE if cosine else 1 / config.attn_dim_head)
        self.attention = SelfAttention(
            width, config.attn_heads, config.attn_dim_head, scale=scale, cosine=cosine
        )
        if config.zero_init_residual:
            nn.init.zeros_(self.attention.out_norm.weight)

    def forward(self, x: Tensor) -> Tensor:
        return _add_tokens(x, self.attention(_to_tokens(x)))


class LinearAttention(nn.Module):
    """Attention whose cost grows only as the number of positions (Shen et al., 2018)."""

    def __init__(self, config: UnetConfig, width: int) -> None:
        super().__init__()
        self.heads, self.scale_values = config.attn_heads, config.sparse_attn_scale_values
        inner = config.attn_heads * config.attn_dim_head
        self.norm = GainNorm(width)
        self.to_qkv = Linear(width, 3 * inner, bias=False)
        self.to_out = Linear(inner, width, bias=False)
        self.out_norm = GainNorm(width)
        if config.zero_init_residual:
            nn.init.zeros_(self.out_norm.weight)

    def forward(self, x: Tensor) -> Tensor:
        queries, keys, values = (
            self.to_qkv(self.norm(_to_tokens(x))).unflatten(-1, (3, self.heads, -1)).unbind(2)
        )
        _, positions, _, dim_head = queries.shape
        values = F.normalize(values, dim=-1) if self.scale_values else values
        scale = dim_head**-0.5 / (positions if self.scale_values else 1)
        summary = torch.einsum("bnhk,bnhv->bhkv", keys.softmax(1), values) * scale
        mixed = torch.einsum("bnhk,bhkv->bnhv", queries.softmax(-1), summary)
        return _add_tokens(x, self.out_norm(self.to_out(F.gelu(mixed.flatten(2)))))


class CrossAttention(nn.Module):
    """Positions attend to the context tokens, and to one learned null key and value for all heads."""

    def __init__(self, config: UnetConfig, width: int) -> None:
        super().__init__()
        self.cosine = config.cosine_sim_cross_attn
        inner = CROSS_HEADS * CROSS_DIM_HEAD
        self.norm = GainNorm(width)
        self.to_q = Linear(width, inner, bias=False)
        self.to_kv = Linear(config.context_dim, 2 * inner, bias=False)
        self.null_kv = nn.Parameter(torch.randn(2, CROSS_DIM_HEAD))
        self.to_out = Linear(inner, width, bias=False)
        self.out_norm = GainNorm(width)
        if config.zero_init_residual:
            nn.init.zeros_(self.out_norm.weight)

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        normed = self.norm(_to_tokens(x))
        pairs = self.to_kv(context).unflatten(-1, (2, CROSS_HEADS, -1))
        null = self.null_kv.to(pairs.dtype)[:, None].expand(len(x), 1, -1, CROSS_HEADS, -1)
        keys, values = torch.cat((null, pairs), dim=1).unbind(2)  # (batch, tokens, heads, dim_head)
        _, positions, width = normed.shape
        folds = self._folding_pays(positions, width, keys.shape[1])
        attend = self._folded if folds and _is_bare(self.to_q) and _is_bare(self.to_out) else self._plain
        return _add_tokens(x, self.out_norm(attend(normed, keys, values)))

    def _folding_pays(self, positions: int, width: int, tokens: int) -> bool:
        """Whether folding needs fewer multiplications. Cosine attention needs the queries themselves."""
        folded = tokens * width * (positions + CROSS_DIM_HEAD)
        return not self.cosine and folded < positions * CROSS_DIM_HEAD * (width + tokens)

    def _plain(self, normed: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        queries = self.to_q(normed).unflatten(-1, (CROSS_HEADS, -1))
        if self.cosine:
            queries, keys = (F.normalize(x, dim=-1).to(values.dtype) for x in (queries, keys))
        queries, keys, values = (x.transpose(1, 2) for x in (queries, keys, values))
        scale = COSINE_SCALE if self.cosine else CROSS_DIM_HEAD**-0.5
        mixed = F.scaled_dot_product_attention(queries, keys, values, scale=scale)
        return self.to_out(mixed.transpose(1, 2).flatten(2))

    def _folded(self, normed: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Applies the query and output projections to the few tokens instead of the many positions."""
        to_q = self.to_q.weight.unflatten(0, (CROSS_HEADS, -1))
        to_out = self.to_out.weight.unflatten(1, (CROSS_HEADS, -1))
        keys = torch.einsum("bthd,hdw->bhtw", keys * CROSS_DIM_HEAD**-0.5, to_q).flatten(1, 2)
        values = torch.einsum("bthd,whd->bhtw", values, to_out).flatten(1, 2)
        # Positions come last, because a softmax along a short last axis is not vectorised.
        shares = (keys @ normed.mT).unflatten(1, (CROSS_HEADS, -1)).softmax(2)
        return shares.flatten(1, 2).mT @ values


class Conv2d(nn.Conv2d):
    """`torch.nn.Conv2d`, which on a CPU takes a faster algorithm where there is one."""

    def forward(self, input: Tensor, to_kernel: TensorMap = lambda weight: weight) -> Tensor:
        return convolve(self, input, to_kernel)


def padded_conv(width_in: int, width_out: int, kernel: int, stride: int = 1) -> Conv2d:
    """A convolution whose output has the size of its input, divided by the stride."""
    return Conv2d(width_in, width_out, kernel, stride, padding=(kernel - stride) // 2)


def zeroed(layer: Conv2d) -> Conv2d:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def standardized_conv(layer: nn.Module, x: Tensor) -> Tensor:
    """Apply a 3x3 convolution with weight standardization (Qiao et al., 2019)."""
    if isinstance(layer, Conv2d):
        return layer(x, _standardized)
    # An adapter such as LoRA wraps the layer. What must be standardized is their joint kernel, as it is after
    # a merge, and the response to one impulse per channel reveals that. The last image gives the bias.
    identity = next(layer.parameters()).new_ones(x.shape[1]).diag()
    impulses = F.pad(identity[..., None, None], (1, 1, 1, 1, 0, 0, 0, 1))
    with torch.autocast(x.device.type, enabled=False):
        responses = layer(impulses)
    kernel = (responses[:-1] - responses[-1]).transpose(0, 1).flip(2, 3)
    return F.conv2d(x, _standardized(kernel), responses[-1, :, 0, 0], padding=1)


def _standardized(kernel: Tensor) -> Tensor:
    return F.layer_norm(kernel, kernel.shape[1:])


class CrossEmbed(nn.Module):
    """Convolutions side by side, smallest kernel first, give a half, a quarter, ... and the rest."""

    def __init__(self, width_in: int, width_out: int, kernels: Sequence[int], stride: int = 1) -> None:
        super().__init__()
        widths = [width_out // 2**number for number in range(1, len(kernels))]
        if 0 in widths:
            raise ConfigError(
                f"A width of {width_out} is too small for the kernel sizes {kernels}. Use fewer."
            )
        widths.append(width_out - sum(widths))
        self.convs = nn.ModuleList(
            padded_conv(width_in, width, kernel, stride)
            for width, kernel in zip(widths, sorted(kernels), strict=True)
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([conv(x) for conv in self.convs], dim=1)


class NormAct(nn.GroupNorm):
    """Group norm, modulation and SiLU as one layer."""

    def forward(self, input: Tensor, modulation: Tensor | None = None) -> Tensor:
        """`modulation` is (batch, 2 * width): each item's scale minus one, and then its shift."""
        gain, bias = self.weight[None], self.bias[None]
        if modulation is not None:
            scale, shift = modulation.chunk(2, dim=1)
            gain, bias = torch.addcmul(gain, gain, scale), torch.addcmul(bias + shift, bias, scale)
        gain, bias = gain.to(input.dtype)[..., None, None], bias.to(input.dtype)[..., None, None]
        return norm_act(input, gain, bias, self.num_groups, self.eps)


class ResidualBlock(nn.Module):
    """Two convolutions, with the modulation and any cross-attention between them."""

    def __init__(
        self, config: UnetConfig, width_in: int, width: int, groups: int, attends: bool = False
    ) -> None:
        super().__init__()
        self.standardize, self.pre_norm = config.resnet_weight_standardization, config.resnet_pre_norm
        self.conv1 = padded_conv(width_in, width, 3)
        self.to_modulation = nn.Linear(config.modulation_dim, 2 * width)
        self.modulated_norm = NormAct(groups, width)
        self.cross_attention = CrossAttention(config, width) if attends and config.cross_attn else None
        self.conv2 = padded_conv(width, width, 3)
        self.norm = NormAct(math.gcd(groups, width_in), width_in) if self.pre_norm else NormAct(groups, width)
        self.shortcut = nn.Identity() if width_in == width else padded_conv(width_in, width, 1)
        if config.zero_init_residual and self.pre_norm:
            zeroed(self.conv2)
        elif config.zero_init_residual:
            nn.init.zeros_(self.norm.weight)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        if context.recompute and torch.is_grad_enabled():
            return checkpoint(self._run, x, context.modulation, context.tokens, use_reentrant=False)
        return self._run(x, context.modulation, context.tokens)

    def _run(self, x: Tensor, modulation: Tensor, tokens: Tensor | None) -> Tensor:
        hidden = self._convolve(self.conv1, self.norm(x) if self.pre_norm else x)
        hidden = self.modulated_norm(hidden, self.to_modulation(modulation))
        if self.cross_attention:
            hidden = self.cross_attention(hidden, tokens)
        hidden = self._convolve(self.conv2, hidden)
        return (hidden if self.pre_norm else self.norm(hidden)).add_(self.shortcut(x))

    def _convolve(self, layer: nn.Module, x: Tensor) -> Tensor:
        return standardized_conv(layer, x) if self.standardize else layer(x)


def downsample(config: UnetConfig, width_in: int, width_out: int) -> nn.Module:
    if config.cross_embed_downsample:
        return CrossEmbed(width_in, width_out, config.cross_embed_downsample_kernel_sizes, stride=2)
    # Pixel-unshuffle and a 1x1 convolution are one strided 2x2 convolution, without the copy.
    return padded_conv(width_in, width_out, 2 if config.pixel_unshuffle_downsample else 4, stride=2)


def upsample(config: UnetConfig, width_in: int, width_out: int) -> nn.Module:
    if config.transposed_conv_upsample:
        return nn.ConvTranspose2d(width_in, width_out, 4, stride=2, padding=1)
    return Upsample(config, width_in, width_out)


class Upsample(nn.Module):
    def __init__(self, config: UnetConfig, width_in: int, width_out: int) -> None:
        super().__init__()
        self.shuffle = config.pixel_shuffle_upsample
        self.conv = padded_conv(width_in, *((4 * width_out, 1) if self.shuffle else (width_out, 3)))
        if self.shuffle:
            # The four pixels of a square start alike, against chequerboards (Aitken et al., 2017).
            kernel = nn.init.kaiming_uniform_(torch.empty(width_out, width_in, 1, 1))
            zeroed(self.conv).weight.detach().copy_(kernel.repeat_interleave(4, dim=0))

    def forward(self, x: Tensor) -> Tensor:
        if self.shuffle:
            return F.pixel_shuffle(F.silu(self.conv(x)), 2)
        return self.conv(F.interpolate(x, scale_factor=2.0))


class LevelReadout(nn.Module):
    """Brings one level's output to the head's size and width."""

    def __init__(self, width_in: int, width_out: int) -> None:
        super().__init__()
        self.conv = padded_conv(width_in, width_out, 3)
        self.norm = NormAct(COMBINER_GROUPS, width_out)

    def forward(self, x: Tensor, height: int, width: int) -> Tensor:
        if x.shape[2] != height:
            x = _cubic_weights(x, x.shape[2], height) @ x @ _cubic_weights(x, x.shape[3], width).T
        return self.norm(self.conv(channels_last(x)))


def _cubic_weights(like: Tensor, size_in: int, size_out: int) -> Tensor:
    """(size_out, size_in): Keys' cubic kernel with a = -1/2 and zeros outside, unlike torch's bicubic."""
    centres = (torch.arange(size_out, device=like.device) + 0.5) * (size_in / size_out) - 0.5
    gap = (centres[:, None] - torch.arange(size_in, device=like.device)).abs().clamp_max(2)
    near, far = (1.5 * gap - 2.5) * gap**2 + 1, ((2.5 - 0.5 * gap) * gap - 4) * gap + 2
    return torch.where(gap <= 1, near, far).to(like.dtype)
