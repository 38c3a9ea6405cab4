"""Our kernels in diffusers' layers. The weights, their names and the results stay as they are."""

from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffusion_core._kernels import kernels_apply
from diffusion_core.errors import import_extra
from diffusion_core.layers import Linear

from .._kernels import channels_last
from .._kernels.convolution import convolve
from .._kernels.norm import norm_act

diffusers = import_extra("diffusers", "dalle2-unet", "pretrained")
attention_processor: Any = import_extra("diffusers.models.attention_processor", "dalle2-unet", "pretrained")
resnet: Any = import_extra("diffusers.models.resnet", "dalle2-unet", "pretrained")
upsampling: Any = import_extra("diffusers.models.upsampling", "dalle2-unet", "pretrained")

Module = TypeVar("Module", bound=nn.Module)


class Conv2d(nn.Conv2d):
    """On a CPU it answers channels-last, which the layers after it then keep."""

    def forward(self, input: Tensor) -> Tensor:
        if not kernels_apply(input) or input.ndim != 4:
            return super().forward(input)
        return convolve(self, channels_last(input), lambda weight: weight)


class Upsample2D(upsampling.Upsample2D):
    """diffusers leaves channels-last for batches of 64 or more, because of a limit that only CUDA has."""

    def forward(self, hidden_states: Tensor, output_size: Any = None, *args: Any, **kwargs: Any) -> Tensor:
        usual = self.interpolate and self.name == "conv" and not (self.norm or self.use_conv_transpose)
        if not usual or output_size is not None or not kernels_apply(hidden_states):
            return super().forward(hidden_states, output_size, *args, **kwargs)
        x = F.interpolate(hidden_states, scale_factor=2.0)
        return x if self.conv is None else self.conv(x)


class ResnetBlock2D(resnet.ResnetBlock2D):
    """Fuses each norm with its modulation and SiLU."""

    def forward(self, input_tensor: Tensor, temb: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        x = input_tensor
        usual = (
            isinstance(self.nonlinearity, nn.SiLU) and type(self.norm1) is type(self.norm2) is nn.GroupNorm
        )
        if not usual or not kernels_apply(x):
            return super().forward(x, temb, *args, **kwargs)
        hidden = _norm_act(self.norm1, x)
        if resample := self.upsample or self.downsample:
            x, hidden = resample(x), resample(hidden)
        hidden, scale_shift = self.conv1(hidden), None
        if self.time_emb_proj is not None:
            time = self.time_emb_proj(temb if self.skip_time_act else F.silu(temb))[:, :, None, None]
            if self.time_embedding_norm == "scale_shift":
                scale_shift = time
            else:
                hidden = _add(hidden, time)
        hidden = _norm_act(self.norm2, hidden, scale_shift)
        hidden = self.conv2(self.dropout(hidden))
        hidden = _add(hidden, x if self.conv_shortcut is None else self.conv_shortcut(x))
        return hidden if self.output_scale_factor == 1 else hidden / self.output_scale_factor


class SelfAttentionProcessor(attention_processor.AttnProcessor2_0):
    """Reads a channels-last feature map as tokens, where diffusers transposes it back and forth."""

    def __call__(
        self,
        attn: Any,
        x: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        temb: Tensor | None = None,
    ) -> Tensor:
        unusual = encoder_hidden_states, attention_mask, attn.norm_q, attn.norm_k, attn.spatial_norm
        usual = x.ndim == 4 and attn.residual_connection and all(part is None for part in unusual)
        if not usual or not kernels_apply(x):
            return super().__call__(attn, x, encoder_hidden_states, attention_mask, temb)
        tokens, projections = normed_tokens(attn, x), (attn.to_q, attn.to_k, attn.to_v)
        heads = (layer(tokens).unflatten(-1, (attn.heads, -1)).transpose(1, 2) for layer in projections)
        mixed = F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        x = add_tokens(x, attn.to_out[1](attn.to_out[0](mixed)))
        return x if attn.rescale_output_factor == 1 else x / attn.rescale_output_factor


_FASTER: dict[type, type] = {
    nn.Conv2d: Conv2d,
    nn.Linear: Linear,
    upsampling.Upsample2D: Upsample2D,
    resnet.ResnetBlock2D: ResnetBlock2D,
}


def speed_up(module: Module) -> Module:
    """Give the layers of a diffusers model our kernels, in place."""
    for layer in module.modules():
        layer.__class__ = _FASTER.get(type(layer), type(layer))
        if type(getattr(layer, "processor", None)) is attention_processor.AttnProcessor2_0:
            layer.processor = SelfAttentionProcessor()
    return module


def normed_tokens(attn: Any, x: Tensor) -> Tensor:
    """(batch, width, h, w) -> (batch, h * w, width), after the attention layer's group norm."""
    normed = x if attn.group_norm is None else attn.group_norm(x)
    return normed.permute(0, 2, 3, 1).flatten(1, 2)


def add_tokens(x: Tensor, tokens: Tensor) -> Tensor:
    return x + tokens.unflatten(1, x.shape[2:]).permute(0, 3, 1, 2)


def _norm_act(norm: nn.GroupNorm, x: Tensor, scale_shift: Tensor | None = None) -> Tensor:
    if scale_shift is None and not torch.is_grad_enabled():
        return F.silu(norm(x), inplace=True)
    gain, bias = norm.weight[None, :, None, None], norm.bias[None, :, None, None]
    if scale_shift is not None:
        scale, shift = scale_shift.chunk(2, dim=1)
        gain, bias = gain * (1 + scale), bias * (1 + scale) + shift
    return norm_act(x, gain.to(x.dtype), bias.to(x.dtype), norm.num_groups, norm.eps)


def _add(fresh: Tensor, other: Tensor) -> Tensor:
    """Their sum, which may take the place of `fresh`."""
    return fresh + other if torch.is_grad_enabled() or fresh.dtype != other.dtype else fresh.add_(other)
