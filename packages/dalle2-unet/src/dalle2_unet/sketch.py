"""A sketch of the image from its embedding alone, which a Unet sees and corrects.

Modulation says little of where things are, and a narrow Unet has few weights to remember images with. Each
weight here serves once per image, so this remembers much at a small part of the Unet's cost.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffusion_core.backbone import Condition, conditioned, rows_of
from diffusion_core.diffusion import Diffusion
from diffusion_core.layers import Linear

_JITTER = 0.15  # Of the embedding, so that one which the prior draws a little wrong gives the same sketch.
_FEWEST_DENOISED = 16


class Sketcher(nn.Sequential):
    def __init__(self, embed_dim: int, width: int, channels: int, side: int) -> None:
        pixels: Any = Linear(width, channels * side**2)
        nn.init.zeros_(pixels.weight)
        pixels.lr_scale = 0.35  # For AdamW. Muon would spend longer on this layer than the Unet's pass takes.
        hidden = Linear(embed_dim, width), nn.GELU(), nn.LayerNorm(width, elementwise_affine=False)
        super().__init__(*hidden, pixels, nn.Unflatten(1, (channels, side, side)))


def blend(output: Tensor, sketch: Tensor, noisy: Tensor) -> Tensor:
    """The last two channels of `output` say how much of the sketch and of the input to add to each pixel."""
    kept = sketch * (1 + output[:, -2:-1]) + noisy * output[:, -1:]
    return output[:, :-2] + F.pad(kept, (0, 0, 0, 0, 0, output.shape[1] - 2 - kept.shape[1]))


def sketch_loss(unet: Any, diffusion: Diffusion, condition: Condition, clean: Tensor) -> Tensor:
    """The sketch learns all the images by regression, and the Unet learns to denoise some of them."""
    assert condition.image_embed is not None
    embed = condition.image_embed.to(unet.dtype)
    embed = embed + _JITTER * embed.square().mean(1, keepdim=True).sqrt() * torch.randn_like(embed)
    sketch = unet.conditioner.sketcher(embed)
    some = slice(None, None, max(min(len(clean) // _FEWEST_DENOISED, unet.config.sketch_ratio), 1))
    few = rows_of(condition._replace(image_embed=embed), some)
    prepared = unet.conditioner.encode(few, sketch[some].detach())
    network = conditioned(unet, few, unet.config.channels_out or unet.config.channels, prepared)
    target = F.interpolate(clean, sketch.shape[2:], mode="bilinear", antialias=True)
    return F.mse_loss(sketch.float(), target) + diffusion.loss(network, clean[some])
