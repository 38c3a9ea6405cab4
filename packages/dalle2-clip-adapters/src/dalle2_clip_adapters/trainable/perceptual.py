"""A perceptual distance in the features of a trained CLIP: LPIPS (Zhang et al., 2018) with equal weights."""

import copy
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..base import convert_channels
from .model import CLIP


def perceptual_distance(clip: CLIP) -> Callable[[Tensor, Tensor], Tensor]:
    """From two batches of images in [0, 1] to each pair's distance, which lies between 0 and 4."""
    frozen = copy.deepcopy(clip).requires_grad_(False).eval()

    def features(images: Tensor) -> list[Tensor]:
        # Convolutions take any size, and the gradient of resizing is not reproducible on a GPU.
        is_conv = frozen.config.visual_type == "conv"
        pixels = convert_channels(images, frozen.image_channels) if is_conv else frozen._pixels(images)
        return [F.normalize(level.float(), dim=-1) for level in frozen.image_encoder.levels(pixels)]

    def distance(images: Tensor, targets: Tensor) -> Tensor:
        pairs = zip(features(images), features(targets), strict=True)
        return torch.stack([(seen - wanted).square().sum(2).mean(1) for seen, wanted in pairs]).mean(0)

    return distance
