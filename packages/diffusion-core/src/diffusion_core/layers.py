"""Small layers that both networks use."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class GainNorm(nn.LayerNorm):
    """Layer norm with a gain and no bias."""

    def __init__(self, dim: int) -> None:
        super().__init__(dim, eps=1e-5, bias=False)


def sinusoidal_features(t: Tensor, dim: int) -> Tensor:
    """(batch,) -> (batch, dim): sines, then cosines. Always fp32, since bf16 cannot tell 998 from 999."""
    half = dim // 2
    exponents = torch.arange(half, device=t.device, dtype=torch.float32)
    angles = t.float()[:, None] * torch.exp(exponents * (-math.log(10000) / max(half - 1, 1)))
    return F.pad(torch.cat((angles.sin(), angles.cos()), dim=-1), (0, dim % 2))


def widen(x: Tensor) -> Tensor:
    """To fp32, unless it is wider already."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


class Standardizer(nn.Module):
    """Centres and scales each feature, because CLIP's embeddings fill only a narrow cone.

    The statistics are saved with the weights. Until `fit`, they suit vectors of unit length.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(dim))
        self.register_buffer("deviation", torch.full((dim,), dim**-0.5))

    @torch.no_grad()
    def fit(self, embeddings: Tensor) -> None:
        embeddings = embeddings.float()
        # A feature that never varied in training must not explode when a new prompt moves it.
        floor = 0.05 * embeddings.square().mean().sqrt().clamp_min(1e-6)
        self.mean.copy_(embeddings.mean(0))
        self.deviation.copy_(embeddings.std(0, correction=0).clamp_min(floor))

    def forward(self, embeddings: Tensor) -> Tensor:
        return (embeddings - self.mean) / self.deviation

    def undo(self, standardized: Tensor) -> Tensor:
        return standardized * self.deviation + self.mean
