"""The layers that our networks share."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ._kernels import kept_linear
from .checks import check_tensor
from .errors import InputError

COSINE_SCALE = 16.0

# Applies rotary positions to (batch, tokens, heads, dim_head).
Rotate = Callable[[Tensor], Tensor]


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
    def fit(self, embeddings: Tensor, name: str = "embeddings") -> None:
        embeddings = check_tensor(name, embeddings, ("count", len(self.mean))).float()
        if not len(embeddings) or not embeddings.isfinite().all():
            raise InputError(f"{name} is empty or not finite, but should hold CLIP's embeddings.")
        # A feature that never varied in training must not explode when a new prompt moves it.
        floor = 0.05 * embeddings.square().mean().sqrt().clamp_min(1e-6)
        self.mean.copy_(embeddings.mean(0))
        self.deviation.copy_(embeddings.std(0, correction=0).clamp_min(floor))

    def forward(self, embeddings: Tensor) -> Tensor:
        return (embeddings - self.mean) / self.deviation

    def undo(self, standardized: Tensor) -> Tensor:
        return standardized * self.deviation + self.mean


class Linear(nn.Linear):
    """`torch.nn.Linear`, which on a CPU takes a faster matrix product where there is one."""

    def forward(self, input: Tensor) -> Tensor:
        return kept_linear(self, input)


class SelfAttention(nn.Module):
    """Every head has its own queries. All share one key and value per token, and a learned null pair.

    It is split into two methods, so that a causal caller can cache the keys and values of a prefix.
    """

    def __init__(
        self, dim: int, heads: int, dim_head: int, *, scale: float, cosine: bool = False, dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.heads, self.scale, self.cosine, self.dropout = heads, scale, cosine, dropout
        self.norm = GainNorm(dim)
        self.to_q = Linear(dim, heads * dim_head, bias=False)
        self.to_kv = Linear(dim, 2 * dim_head, bias=False)
        self.null_kv = nn.Parameter(torch.randn(2, dim_head))
        self.to_out = Linear(heads * dim_head, dim, bias=False)
        self.out_norm = GainNorm(dim)

    def forward(self, tokens: Tensor) -> Tensor:
        """(batch, tokens, dim) -> the same, without the residual."""
        normed = self.norm(tokens)
        return self.attend(normed, *self.keys_values(normed))

    def keys_values(
        self, normed: Tensor, rotate: Rotate | None = None, past: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Each (batch, positions, dim_head): those of `past`, or else the null pair, then these tokens'.

        A `past` of one item serves the whole batch.
        """
        keys, values = self.to_kv(normed).chunk(2, dim=-1)
        if rotate:
            keys = rotate(keys[:, :, None])[:, :, 0]
        if past is None:
            null_key, null_value = self.null_kv.to(values.dtype)[:, None, None]
            past = self._unit(null_key), null_value
        past_keys, past_values = (x.expand(len(keys), -1, -1) for x in past)
        return torch.cat((past_keys, self._unit(keys)), dim=1), torch.cat((past_values, values), dim=1)

    def attend(
        self,
        normed: Tensor,
        keys: Tensor,
        values: Tensor,
        rotate: Rotate | None = None,
        bias: Tensor | None = None,
    ) -> Tensor:
        """`bias` is (tokens, heads, positions), with minus infinity where a token may not look."""
        queries = self.to_q(normed).unflatten(-1, (self.heads, -1))
        queries = self._unit(rotate(queries) if rotate else queries)
        # Heads that share keys are just more queries of one head: no copy, and any fused kernel takes it.
        mixed = F.scaled_dot_product_attention(
            queries.flatten(1, 2)[:, None].to(values.dtype),
            keys[:, None].to(values.dtype),
            values[:, None],
            attn_mask=None if bias is None else bias.flatten(0, 1).to(values.dtype),
            dropout_p=self.dropout if self.training else 0.0,
            scale=self.scale,
        )
        return self.out_norm(self.to_out(mixed.reshape(*normed.shape[:2], -1)))

    def _unit(self, x: Tensor) -> Tensor:
        return F.normalize(x, dim=-1) if self.cosine else x


@contextmanager
def visiting(module: nn.Module, device: torch.device | None) -> Iterator[None]:
    """Keep the module's children on `device` for a while, if one is given. A borrowed CLIP is no child."""
    parts = nn.ModuleList(module.children() if device else ())
    home = next(parts.parameters(), torch.empty(0)).device
    try:
        parts.to(device)
        yield
    finally:
        parts.to(home)
