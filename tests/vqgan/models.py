"""Tiny VAEs and pictures for the VQGAN tests."""

import torch
from torch import nn

from dalle2_unet.vqgan.vae import VQGanVAE

SIZES = {"dim": 8, "image_size": 16, "layers": 2, "vq_codebook_size": 32, "vq_codebook_dim": 8}
BODIES = {
    "resnet": {"attn_heads": 2, "attn_dim_head": 4},
    "vit": {"patch_size": 4, "heads": 2, "dim_head": 4},
}


def tiny_vae(**options):
    torch.manual_seed(0)
    vgg = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
    own_vgg = {"vgg": vgg} if options.get("use_vgg_and_gan", True) else {}
    return VQGanVAE(**SIZES | BODIES[options.get("vae_type", "resnet")] | own_vgg | options)


def pictures(count=4, channels=3, size=(16, 16), seed=1):
    """Red, green and blue squares on grey."""
    generator = torch.Generator().manual_seed(seed)
    images = torch.full((count, channels, *size), 0.3)
    for image in images:
        y, x, channel = torch.randint(9, (3,), generator=generator).tolist()
        image[:, y : y + 8, x : x + 8] = 0.1
        image[channel % channels, y : y + 8, x : x + 8] = 0.9
    return images


def train(players, steps):
    optimizers = [torch.optim.Adam(player.parameters(), 2e-3, fused=True) for player in players]
    for step in range(steps):
        images = pictures(8, seed=100 + step)
        for player, optimizer in zip(players, optimizers, strict=True):
            optimizer.zero_grad()
            player(images=images).backward()
            optimizer.step()
