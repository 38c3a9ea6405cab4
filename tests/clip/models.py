"""Tiny models and pictures for the CLIP tests."""

import itertools

import torch

from dalle2_clip_adapters import CLIP

SHARED = {
    "dim_text": 16,
    "dim_image": 16,
    "dim_latent": 8,
    "num_text_tokens": 2000,
    "text_enc_depth": 1,
    "text_seq_len": 12,
    "text_heads": 2,
    "text_dim_head": 8,
    "visual_enc_depth": 1,
    "visual_image_size": 16,
}
VIT = {"visual_patch_size": 8, "visual_heads": 2, "visual_dim_head": 8}
CAPTIONS = ["a red dog", "the green house at night", "a cat", "blue"]
COLOURS = {"red": (1.0, 0, 0), "green": (0, 1.0, 0), "blue": (0, 0, 1.0)}
CORNERS = {"top left": (0, 0), "top right": (0, 8), "bottom left": (8, 0), "bottom right": (8, 8)}
SCENES = list(itertools.product(COLOURS, CORNERS))


def tiny_clip(**options):
    torch.manual_seed(0)
    return CLIP(**SHARED | (VIT if options.get("visual_type") != "conv" else {}) | options)


def pictures(count=4, size=16, channels=3):
    return torch.rand(count, channels, size, size, generator=torch.Generator().manual_seed(1))


def draw(scenes):
    """A coloured square somewhere in each named corner, and the captions."""
    images = torch.rand(len(scenes), 3, 16, 16) * 0.1
    for image, (colour, corner) in zip(images, scenes, strict=True):
        y, x = (side + int(torch.randint(4, ())) for side in CORNERS[corner])
        image[:, y : y + 5, x : x + 5] = torch.tensor(COLOURS[colour])[:, None, None]
    return [f"{colour} square at the {corner}" for colour, corner in scenes], images


def train(clip, scenes, steps):
    optimizer = torch.optim.Adam(clip.parameters(), 2e-3, fused=True)
    for _ in range(steps):
        optimizer.zero_grad()
        clip(*draw(scenes * 2), return_loss=True).backward()
        optimizer.step()
    return clip
