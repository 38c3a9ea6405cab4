"""Bringing pictures to the size and channels that an encoder was trained on."""

import torch.nn.functional as F
from torch import Tensor

from diffusion_core.errors import InputError


def convert_channels(images: Tensor, channels: int) -> Tensor:
    """Between grey, RGB and RGBA. What is transparent turns white."""
    found = images.shape[1]
    if found == channels:
        return images
    if not {found, channels} <= {1, 3, 4}:
        expected = "1, 3 or 4" if channels in (1, 3, 4) else channels
        raise InputError(f"images has {found} channels, expected {expected}.")
    if found == 4:
        images = 1 - (1 - images[:, :3]) * images[:, 3:]
    rgb = images.expand(-1, 3, -1, -1)
    if channels == 1:
        red, green, blue = rgb.split(1, dim=1)
        return 0.299 * red + 0.587 * green + 0.114 * blue  # ITU-R 601, as in Pillow
    return rgb if channels == 3 else F.pad(rgb, (0, 0, 0, 0, 0, 1), value=1)


def resize(images: Tensor, size: int, squash: bool = False) -> Tensor:
    """The central square, or with `squash` the whole picture, resized with antialiasing."""
    if not squash:
        height, width = images.shape[-2:]
        side = min(height, width)
        images = images.narrow(2, (height - side) // 2, side).narrow(3, (width - side) // 2, side)
    if images.shape[-2:] == (size, size):
        return images
    return F.interpolate(images.float(), (size, size), mode="bicubic", antialias=True).clamp(0, 1)
