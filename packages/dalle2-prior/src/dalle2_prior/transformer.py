"""A causal transformer that is read at its last token, and can keep the keys and values of a prefix."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffusion_core.layers import COSINE_SCALE, GainNorm, Linear, Rotate, SelfAttention

from .config import ROTARY_FEATURES, PriorNetworkConfig

BUCKETS = 32
MAX_DISTANCE = 128

# Keys and values of each layer, each (batch or 1, 1 + tokens, dim_head). Empty before the first token.
Cache = tuple[tuple[Tensor, Tensor], ...]


def rotation(positions: Tensor, dim_head: int) -> Rotate:
    """Rotary embedding (Su et al., 2021): turns adjacent pairs among the first features of each head."""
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
    """A logit per head and bucket of distances (Raffel et al., 2020), and minus infinity for later tokens."""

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


class Placement(NamedTuple):
    """The rotary embedding and the attention bias for tokens at given positions."""

    rotate: Rotate | None
    bias: Tensor


class FeedForward(nn.Module):
    """SwiGLU (Shazeer, 2020)."""

    def __init__(self, config: PriorNetworkConfig) -> None:
        super().__init__()
        hidden = int(config.dim * config.ff_mult)
        self.norm = GainNorm(config.dim)
        self.to_value = Linear(config.dim, hidden, bias=False)
        self.to_gate = Linear(config.dim, hidden, bias=False)
        self.hidden_norm = GainNorm(hidden) if config.normformer else nn.Identity()
        self.dropout = nn.Dropout(config.ff_dropout)
        self.to_out = Linear(hidden, config.dim, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        normed = self.norm(tokens)
        hidden = self.to_value(normed) * F.silu(self.to_gate(normed))
        return self.to_out(self.dropout(self.hidden_norm(hidden)))


class Layer(nn.Module):
    def __init__(self, config: PriorNetworkConfig) -> None:
        super().__init__()
        cosine = config.cosine_sim_attn
        self.attention = SelfAttention(
            config.dim,
            config.heads,
            config.dim_head,
            scale=COSINE_SCALE if cosine else config.dim_head**-0.5,
            cosine=cosine,
            dropout=config.attn_dropout,
        )
        self.feed_forward = FeedForward(config)

    def forward(
        self,
        tokens: Tensor,
        past: tuple[Tensor, Tensor] | None,
        rotate: Rotate | None,
        read: Placement | None,
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """Every token gives a key and a value, but only the last ones, which `read` covers, get an output."""
        normed = self.attention.norm(tokens)
        keys_values = self.attention.keys_values(normed, rotate, past)
        if read is None:
            return tokens[:, :0], keys_values
        if len(read.bias) < tokens.shape[1]:
            tokens, normed = tokens[:, -len(read.bias) :], normed[:, -len(read.bias) :]
        tokens = tokens + self.attention.attend(normed, *keys_values, read.rotate, read.bias)
        return tokens + self.feed_forward(tokens), keys_values


class CausalTransformer(nn.Module):
    def __init__(self, config: PriorNetworkConfig) -> None:
        super().__init__()
        self.config = config
        self.norm_in = GainNorm(config.dim) if config.norm_in else nn.Identity()
        self.position_bias = CausalBias(config.heads, config.position_bias_scale)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.depth))
        self.norm_out = GainNorm(config.dim) if config.norm_out else nn.Identity()
        self.to_out = Linear(config.dim, config.embed_dim, bias=False) if config.final_proj else nn.Identity()

    def forward(self, tokens: Tensor, past: Cache = ()) -> Tensor:
        """(batch, tokens, dim), which follow those in `past` -> (batch, embed_dim) at the last one."""
        last = self._run(tokens, past, read_last=True)[0][:, 0]
        if self.config.divide_by_max:
            last = last / last.amax(dim=-1, keepdim=True).detach()
        return self.to_out(self.norm_out(last))

    def extend(self, tokens: Tensor, past: Cache = ()) -> Cache:
        """The keys and values that later tokens need: those in `past`, followed by these tokens'."""
        return self._run(tokens, past, read_last=False)[1]

    def _run(self, tokens: Tensor, past: Cache, read_last: bool) -> tuple[Tensor, Cache]:
        start = past[0][0].shape[1] - 1 if past else 0
        length = start + tokens.shape[1]
        positions = torch.arange(start, length, device=tokens.device)
        everywhere = self._place(positions, length)
        at_end = self._place(positions[-1:], length) if read_last else None

        tokens = self.norm_in(tokens)
        cache = []
        for index, layer in enumerate(self.layers):
            read = at_end if index == len(self.layers) - 1 else everywhere
            tokens, keys_values = layer(tokens, past[index] if past else None, everywhere.rotate, read)
            cache.append(keys_values)
        return tokens, tuple(cache)

    def _place(self, positions: Tensor, length: int) -> Placement:
        rotate = rotation(positions, self.config.dim_head) if self.config.rotary_emb else None
        return Placement(rotate, self.position_bias.between(positions, length))
