"""Token positions: rotary embedding (Su et al., 2021) and T5's bias (Raffel et al., 2020)."""

import math

import torch
from torch import Tensor, nn

from diffusion_core.layers import Rotate

from .config import ROTARY_FEATURES

BUCKETS = 32
MAX_DISTANCE = 128


def rotation(positions: Tensor, dim_head: int) -> Rotate:
    """Turns adjacent pairs among the first features of each head, for tokens at `positions`."""
    turned = min(ROTARY_FEATURES, dim_head)
    exponents = torch.arange(0, turned, 2, device=positions.device, dtype=torch.float32) / turned
    angles = positions[:, None, None] * 10000**-exponents
    cos, sin = angles.cos(), angles.sin()

    def rotate(x: Tensor) -> Tensor:
        pairs, rest = x.split((turned, dim_head - turned), dim=-1)
        first, second = pairs.unflatten(-1, (-1, 2)).unbind(-1)
        pairs = torch.stack((first * cos - second * sin, second * cos + first * sin), dim=-1)
        return torch.cat((pairs.flatten(-2).to(x.dtype), rest), dim=-1)

    return rotate


class CausalBias(nn.Embedding):
    """A learned logit per head and bucket of distances, and minus infinity for later tokens."""

    def __init__(self, heads: int, scale: float = 1.0) -> None:
        super().__init__(BUCKETS, heads)
        self.scale = scale

    def between(self, positions: Tensor, length: int) -> Tensor:
        """(tokens, heads, 1 + length), from the tokens at `positions` to the null key and all tokens."""
        # The null key counts as key 0, so a token's own key is at distance -1.
        distance = positions[:, None] - torch.arange(length + 1, device=positions.device)
        exact = BUCKETS // 2
        far = torch.log(distance.clamp_min(exact) / exact) / math.log(MAX_DISTANCE / exact) * exact
        bucket = (distance.clamp(0, exact) + far.long()).clamp_max(BUCKETS - 1)
        bias = self.scale * self(bucket)
        return bias.masked_fill(distance[..., None] < -1, -math.inf).transpose(1, 2).contiguous()
