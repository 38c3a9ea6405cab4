"""Resizing and cropping batches of pictures, without waiting for their device."""

import torch
import torch.nn.functional as F
from torch import Tensor

Size = tuple[int, int]


def resize(images: Tensor, size: Size) -> Tensor:
    """Cut the middle to the aspect of `size`, then scale with antialiasing."""
    images = _to_aspect(images, size)
    if images.shape[2:] == size:
        return images
    resized = F.interpolate(images.float(), size, mode="bicubic", antialias=True).to(images.dtype)
    # A cubic overshoots at edges.
    return resized.clamp(images.amin((1, 2, 3), keepdim=True), images.amax((1, 2, 3), keepdim=True))


def resize_mask(keep: Tensor, size: Size) -> Tensor:
    """(batch, 1, height, width), bool: a pixel is kept only if all that it covers is kept."""
    return F.adaptive_max_pool2d(_to_aspect(~keep, size).float(), size) == 0


def random_crop(images: Tensor, side: int) -> Tensor:
    """A square from each picture, each at its own place."""
    for axis in (2, 3):
        starts = torch.randint(images.shape[axis] - side + 1, (len(images), 1, 1, 1), device=images.device)
        steps = torch.arange(side, device=images.device)
        places = starts + (steps[:, None] if axis == 2 else steps)
        images = images.gather(axis, places.expand(*images.shape[:axis], side, *images.shape[axis + 1 :]))
    return images


def _to_aspect(images: Tensor, size: Size) -> Tensor:
    height, width = images.shape[2:]
    new_height = max(1, min(height, round(width * size[0] / size[1])))
    new_width = max(1, min(width, round(height * size[1] / size[0])))
    top, left = (height - new_height) // 2, (width - new_width) // 2
    return images[:, :, top : top + new_height, left : left + new_width]
