"""Attention over the positions of a feature map. Each layer adds its own residual."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffusion_core.layers import COSINE_SCALE, GainNorm, Linear, SelfAttention

from .config.unet import UnetConfig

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
