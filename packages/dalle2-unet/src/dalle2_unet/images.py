"""Resizing and cropping batches of pictures, without waiting for their device."""

import torch
import torch.nn.functional as F
from torch import Tensor

Size = tuple[int, int]


def resize(pictures: Tensor, size: Size) -> Tensor:
    """Cut the middle to the aspect of `size`, then scale with antialiasing."""
    pictures = _to_aspect(pictures, size)
    if pictures.shape[2:] == size:
        return pictures
    resized = F.interpolate(pictures.float(), size, mode="bicubic", antialias=True).to(pictures.dtype)
    # A cubic overshoots at edges.
    return resized.clamp(pictures.amin((1, 2, 3), keepdim=True), pictures.amax((1, 2, 3), keepdim=True))


def resize_mask(keep: Tensor, size: Size) -> Tensor:
    """(batch, 1, height, width), bool: a pixel is kept only if all that it covers is kept."""
    return F.adaptive_max_pool2d(_to_aspect(~keep, size).float(), size) == 0


def random_crop(pictures: Tensor, side: int) -> Tensor:
    """A square from each picture, each at its own place."""
    for axis in (2, 3):
        starts = torch.randint(
            pictures.shape[axis] - side + 1, (len(pictures), 1, 1, 1), device=pictures.device
        )
        steps = torch.arange(side, device=pictures.device)
        places = starts + (steps[:, None] if axis == 2 else steps)
        pictures = pictures.gather(
            axis, places.expand(*pictures.shape[:axis], side, *pictures.shape[axis + 1 :])
        )
    return pictures


def _to_aspect(pictures: Tensor, size: Size) -> Tensor:
    height, width = pictures.shape[2:]
    new_height = max(1, min(height, round(width * size[0] / size[1])))
    new_width = max(1, min(width, round(height * size[1] / size[0])))
    top, left = (height - new_height) // 2, (width - new_width) // 2
    return pictures[:, :, top : top + new_height, left : left + new_width]
