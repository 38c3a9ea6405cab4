"""A rule that reads an image's scene from its pixels alone."""

import math
import re
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from diffusion_core.errors import InputError

from .scenes import BACKGROUNDS, COLOURS, PLACES, SEEN_PROMPTS, SHAPES, SIDE, Scene, coverage

# What the rule tolerates.
MAX_COLOUR_ERROR, MAX_PLACE_ERROR, READABLE_WIDTHS = 0.3, 3.5, (9, 16.5)
BLURS, MIN_OVERLAP, NOISE_FLOOR = (0, 0.5, 0.8), 0.8, 0.1


def score(images: Tensor, prompts: Sequence[str]) -> Tensor:
    """Whether each image has its prompt's colour, shape and place."""
    if len(images) != len(prompts):
        raise InputError(f"Got {len(images)} pictures and {len(prompts)} prompts. Give one prompt for each.")
    wanted, scenes = [_parse(prompt) for prompt in prompts], map(read_scene, images)
    right = [scene is not None and scene[:3] == words for scene, words in zip(scenes, wanted, strict=True)]
    return torch.tensor(right, dtype=torch.bool, device=images.device)


def read_scene(image: Tensor) -> Scene | None:
    """The scene in a (3, height, width) image in [0, 1]; None unless it shows one clean shape."""
    small = F.interpolate(image[None].detach().float().cpu().clamp(0, 1), (SIDE, SIDE), mode="area")
    pixels = small[0].permute(1, 2, 0).numpy()
    ground = np.median(pixels, axis=(0, 1))
    contrast = np.linalg.norm(pixels - ground, axis=2)
    peak = np.quantile(contrast, 0.98)
    if not peak > 0.2:
        return None
    paint = np.median(pixels[contrast >= peak], axis=0)
    colour, colour_error = _nearest(COLOURS, paint)
    if colour_error > MAX_COLOUR_ERROR or np.linalg.norm(paint - ground) < 0.2:
        return None

    # How much of each pixel the paint covers, and what neither paint nor ground explains.
    along = ((pixels - ground) @ (paint - ground) / np.sum((paint - ground) ** 2)).clip(0, 1)
    stray = np.linalg.norm(pixels - ground - along[..., None] * (paint - ground), axis=2) / peak
    cover = np.where(along > NOISE_FLOOR, along, 0)
    clutter = stray[stray > 3 * NOISE_FLOOR].sum()
    body = cover * (_blur(cover, 1) > NOISE_FLOOR)
    if not body.any():
        return None
    middles = np.arange(SIDE) + 0.5
    x, y = body.sum(0) @ middles / body.sum(), body.sum(1) @ middles / body.sum()

    def fit(shape: str) -> tuple[float, str, float, float]:
        share, drop = SHAPES[shape]
        width = math.sqrt(body.sum() / share)
        sharp = coverage(shape, x, y - drop * width, width, SIDE)
        ideals = [_blur(sharp, sigma) for sigma in BLURS]
        overlap = max(np.minimum(cover, i).sum() / (np.maximum(cover, i).sum() + clutter) for i in ideals)
        return overlap, shape, width, y - drop * width

    overlap, shape, width, middle_y = max(map(fit, SHAPES))
    place, place_error = _nearest(PLACES, np.array([x, middle_y]))
    if overlap < MIN_OVERLAP or place_error > MAX_PLACE_ERROR:
        return None
    if not READABLE_WIDTHS[0] <= width <= READABLE_WIDTHS[1]:
        return None
    return Scene(colour, shape, place, _nearest(BACKGROUNDS, ground)[0])


def _parse(prompt: str) -> tuple[str, ...]:
    found = [re.findall(rf"\b({'|'.join(words)})\b", prompt) for words in (COLOURS, SHAPES, PLACES)]
    if any(len(words) != 1 for words in found):
        raise InputError(f"{prompt!r} must name one colour, shape and place, like {SEEN_PROMPTS[0]!r}.")
    return tuple(words[0] for words in found)


def _blur(plane: np.ndarray, sigma: float) -> np.ndarray:
    if sigma == 0:
        return plane
    weights = np.exp(-(np.subtract.outer(np.arange(SIDE), np.arange(SIDE)) ** 2) / (2 * sigma**2))
    weights /= weights.sum(axis=1, keepdims=True)
    return weights @ plane @ weights.T


def _nearest(choices: dict, value: np.ndarray) -> tuple[str, float]:
    distance, name = min((float(np.linalg.norm(value - point)), name) for name, point in choices.items())
    return name, distance
