"""A user's backbone for the decoder: a transformer over patches, written with public names alone."""

import torch
from torch import nn

from dalle2_unet import DecoderBackboneConfig
from diffusion_core import sinusoidal_features


class DiTConfig(DecoderBackboneConfig):
    kind: str = "dit"
    image_embed_dim: int = 512
    dim: int = 128
    depth: int = 4
    size_multiple: int = 4  # The side of a patch.


class DiT(nn.Module):
    config_class = DiTConfig

    def __init__(self, **options):
        super().__init__()
        self.config = config = DiTConfig(**options)
        dim, patch = config.dim, config.size_multiple
        self.embed = nn.Linear(config.image_embed_dim, dim)
        self.time = nn.Sequential(nn.Linear(dim, dim), nn.SiLU(), nn.Linear(dim, dim))
        self.patchify = nn.Conv2d(config.channels * (1 + config.lowres_cond), dim, patch, stride=patch)
        layer = {
            "nhead": 4,
            "dim_feedforward": 2 * dim,
            "dropout": 0,
            "batch_first": True,
            "norm_first": True,
        }
        self.blocks = nn.Sequential(*(nn.TransformerEncoderLayer(dim, **layer) for _ in range(config.depth)))
        self.unpatchify = nn.ConvTranspose2d(dim, config.channels_out or config.channels, patch, stride=patch)

    def prepare(self, condition):
        return self.embed(condition.image_embed), condition.lowres_image

    def forward(self, x, times, condition):
        embed, lowres = condition
        grid = self.patchify(x if lowres is None else torch.cat((x, lowres), dim=1))
        tokens, dim = grid.flatten(2).transpose(1, 2), self.config.dim
        positions = sinusoidal_features(torch.arange(tokens.shape[1], device=x.device), dim).to(x.dtype)
        context = embed + self.time(sinusoidal_features(times, dim).to(x.dtype))
        tokens = self.blocks(tokens + positions + context[:, None])
        return self.unpatchify(tokens.transpose(1, 2).reshape(grid.shape))
