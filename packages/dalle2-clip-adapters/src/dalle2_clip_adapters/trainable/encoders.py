"""The encoders. Each returns one pooled vector per item, and its per-token encodings."""

import math

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from diffusion_core.layers import Linear

from .config import CLIPConfig

INIT_STD = 0.02


class TransformerLayer(nn.Module):
    def __init__(self, dim: int, heads: int, dim_head: int) -> None:
        super().__init__()
        self.heads = heads
        self.to_qkv = nn.Sequential(nn.LayerNorm(dim), Linear(dim, 3 * heads * dim_head, bias=False))
        self.to_out = Linear(heads * dim_head, dim, bias=False)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(dim), Linear(dim, 4 * dim), nn.GELU(), Linear(4 * dim, dim)
        )

    def forward(self, x: Tensor, key_mask: Tensor | None) -> Tensor:
        q, k, v = rearrange(self.to_qkv(x), "b n (qkv h d) -> qkv b h n d", qkv=3, h=self.heads)
        attended = F.scaled_dot_product_attention(q, k, v, attn_mask=key_mask)
        x = x + self.to_out(rearrange(attended, "b h n d -> b n (h d)"))
        return x + self.feed_forward(x)


class Transformer(nn.Module):
    """Bidirectional, with learned positions."""

    def __init__(
        self, dim: int, length: int, depth: int, heads: int, dim_head: int, position_std: float
    ) -> None:
        super().__init__()
        self.positions = nn.Embedding(length, dim)
        nn.init.normal_(self.positions.weight, std=position_std)
        self.norm_in = nn.LayerNorm(dim)
        self.layers = nn.ModuleList(TransformerLayer(dim, heads, dim_head) for _ in range(depth))
        self.norm_out = nn.LayerNorm(dim)

    def forward(self, x: Tensor, key_mask: Tensor | None = None) -> Tensor:
        x = self.norm_in(x + self.positions.weight[: x.shape[1]])
        for layer in self.layers:
            x = layer(x, key_mask)
        return self.norm_out(x)


class TextEncoder(nn.Module):
    """Starts near a bag of words (faint positions, mean pooling), which carries over to new phrases."""

    seen: Tensor
    learned: Tensor | None

    def __init__(self, config: CLIPConfig) -> None:
        super().__init__()
        dim, num_tokens = config.dim_text, config.num_text_tokens
        self.tokens = nn.Embedding(num_tokens, dim)
        nn.init.normal_(self.tokens.weight, std=INIT_STD)
        sizes = config.text_seq_len, config.text_enc_depth, config.text_heads, config.text_dim_head
        self.transformer = Transformer(dim, *sizes, position_std=INIT_STD / 4)
        # Above zero for tokens met in training. A float, because an EMA skips buffers of other types.
        self.register_buffer("seen", torch.zeros(num_tokens))
        # Rows that are not zero replace those of `tokens`. Outside the state dict, and so the fingerprint.
        self.register_buffer("learned", None, persistent=False)

    def forward(self, ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        vectors = self.tokens(ids)
        if self.learned is not None:
            learned = self.learned[ids]
            vectors = learned.where(learned.any(-1, keepdim=True), vectors)
        encodings = self.contextualize(vectors, mask)
        return encodings.sum(1) / mask.sum(1, keepdim=True), encodings

    def contextualize(self, vectors: Tensor, mask: Tensor) -> Tensor:
        """(batch, length, dim) to the same, with zeros where `mask` is False."""
        return self.transformer(vectors, mask[:, None, None]) * mask[..., None]

    def note_seen(self, ids: Tensor) -> None:
        self.seen.index_fill_(0, ids.flatten(), 1)

    @property
    def trained(self) -> Tensor:
        """(tokens,): True where a token was met in training, or learned afterwards."""
        return self.seen > 0 if self.learned is None else (self.seen > 0) | self.learned.any(1)

    def known(self, ids: Tensor, words: Tensor) -> Tensor:
        """The mask `words` without tokens never trained, whose vectors are noise, unless that leaves none."""
        known = words & self.trained[ids]
        return torch.where(known.any(1, keepdim=True), known, words)


class VisionTransformer(nn.Module):
    def __init__(self, config: CLIPConfig) -> None:
        super().__init__()
        dim, self.patch_size = config.dim_image, config.visual_patch_size
        self.from_colour = Linear(config.channels, dim)
        self.from_texture = Linear(config.channels * self.patch_size**2, dim, bias=False)
        patches = (config.visual_image_size // self.patch_size) ** 2
        sizes = patches, config.visual_enc_depth, config.visual_heads, config.visual_dim_head
        # Positions start as strong as the patches: the mean would otherwise forget where things are.
        self.transformer = Transformer(dim, *sizes, position_std=0.3)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        side = self.patch_size
        patches = rearrange(images * 2 - 1, "b c (h p) (w q) -> b (h w) (p q) c", p=side, q=side)
        # Left in every pixel, a flat background moves all of a patch's weights in step, and drowns the rest.
        colour = patches.mean(2)
        texture = (patches - colour[:, :, None]).flatten(2)
        encodings = self.transformer(self.from_colour(colour) + self.from_texture(texture))
        return encodings.mean(1), encodings

    def levels(self, images: Tensor) -> list[Tensor]:
        return [self(images)[1]]


def conv_layer(dim_in: int, dim_out: int, stride: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(dim_in, dim_out, 3, stride, padding=1, bias=False),
        nn.BatchNorm2d(dim_out),
        nn.ReLU(inplace=True),
    )


class ConvEncoder(nn.Module):
    """Halves the picture until its side is at most 4 cells, doubling the width up to `dim`.

    The pooled vector is the cells' mean, which says what is in the picture wherever it is, plus a linear
    map of all the cells, which says where.
    """

    def __init__(self, config: CLIPConfig) -> None:
        super().__init__()
        dim, channels, depth = config.dim_image, config.channels, config.visual_enc_depth
        halvings = max(1, math.ceil(math.log2(config.visual_image_size / 4)))
        widths = [channels, *(max(dim >> level, min(dim, 16)) for level in reversed(range(halvings)))]
        self.early = nn.Sequential(*(conv_layer(widths[i], widths[i + 1], 2) for i in range(halvings - 1)))
        # A picture too small to halve twice has its residual layers after one layer at full size.
        if halvings == 1:
            self.early.append(conv_layer(channels, dim, 1))
            widths[0] = dim
        self.residuals = nn.ModuleList(conv_layer(widths[-2], widths[-2], 1) for _ in range(depth))
        self.last = conv_layer(widths[-2], dim, 2)
        cells = math.ceil(config.visual_image_size / 2**halvings) ** 2
        self.positions = nn.Embedding(cells, dim)
        nn.init.normal_(self.positions.weight, std=INIT_STD)
        self.layout = Linear(cells * dim, dim)
        self.norm = nn.LayerNorm(dim)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        encodings = self.levels(images)[-1] + self.positions.weight
        layout = self.layout(encodings.flatten(1)) / encodings.shape[1] ** 0.5
        return self.norm(encodings.mean(1) + layout), encodings

    def levels(self, images: Tensor) -> list[Tensor]:
        """The features at each size, as (batch, cells, width)."""
        x, maps = (images * 2 - 1).to(memory_format=torch.channels_last), []
        for layer in self.early:
            maps.append(x := layer(x))
        for layer in self.residuals:
            x = x + layer(x)
        return [rearrange(each, "b c h w -> b (h w) c") for each in (*maps[:-1], x, self.last(x))]
