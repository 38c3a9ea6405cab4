"""Tiny models of diffusers."""

import torch

SMALL = {"block_out_channels": [8, 16], "layers_per_block": 1, "norm_num_groups": 4, "sample_size": 8}
DDPM = SMALL | {
    "down_block_types": ["DownBlock2D", "AttnDownBlock2D"],
    "up_block_types": ["AttnUpBlock2D", "UpBlock2D"],
    "attention_head_dim": None,
    "downsample_padding": 0,
}


@torch.no_grad()
def randomized(module):
    """Norms start as ones and zeros, which would hide a fault."""
    for weight in module.parameters():
        weight.add_(torch.randn_like(weight) * 0.05)
    return module.eval()
