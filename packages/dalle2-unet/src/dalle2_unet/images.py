"""Resizing, cropping and degrading batches of images, without waiting for their device."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .config.decoder import DecoderConfig

Size = tuple[int, int]


def resize(images: Tensor, size: Size) -> Tensor:
    """Cut the middle to the aspect of `size`, then scale with antialiasing."""
    images = _to_aspect(images, size)
    if images.shape[2:] == size:
        return images
    resized = F.interpolate(images.float(), size, mode="bicubic", antialias=True).to(images.dtype)
    # A cubic overshoots at edges.
    return resized.clamp(images.amin((1, 2, 3), keepdim=True), images.amax((1, 2, 3), keepdim=True))


def deblock(images: Tensor, faint: float) -> Tensor:
    """Blurs only where that moves no pixel nearby by `faint` or more, as a video codec's filter does.

    The kernel, (1, 2, 1) / 4, keeps a ramp, and removes any pattern that repeats every two pixels.
    """
    if not faint or min(images.shape[2:]) < 2:
        return images
    padded = F.pad(images, (1, 1, 1, 1), mode="reflect")
    change = F.avg_pool2d(F.avg_pool2d(padded, 2, stride=1), 2, stride=1) - images
    largest = F.max_pool2d(change.abs().amax(1, keepdim=True), 3, stride=1, padding=1)
    return images + change * (2 - 2 * largest / faint).clamp(0, 1)


def resize_mask(keep: Tensor, size: Size) -> Tensor:
    """(batch, 1, height, width), bool: a pixel is kept only if all that it covers is kept."""
    return F.adaptive_max_pool2d(_to_aspect(~keep, size).float(), size) == 0


def grow_hole(keep: Tensor, size: Size) -> Tensor:
    """Kandinsky's mask for latents: the nearest pixels, with the hole grown in all but two directions."""
    hole = F.pad(F.interpolate((~keep).float(), size), (1, 1, 1, 1))
    shifts = ((y, x) for y in range(3) for x in range(3) if (y, x) not in ((0, 2), (2, 0)))
    return torch.stack([hole[..., y : y + size[0], x : x + size[1]] for y, x in shifts]).sum(0) == 0


def random_masks(like: Tensor) -> Tensor:
    """(batch, 1, height, width), False in a random rectangle of each item, which often reaches an edge."""
    inside = []
    for side in like.shape[2:]:
        ends = (torch.rand(2, len(like), 1, device=like.device) * 2 - 0.5) * side
        places = torch.arange(side, device=like.device)
        inside.append((places >= ends.amin(0)) & (places <= ends.amax(0)))
    return ~(inside[0][:, None, :, None] & inside[1][:, None, None, :])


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


def degrade(images: Tensor, size: Size, config: DecoderConfig, blurs: bool) -> Tensor:
    """Scale down for training, and blur to imitate a generated image's flaws (Ho et al., 2021)."""
    if config.lowres_downsample_first:
        images = resize(images, size)
    if blurs:
        low, high = config.blur_sigma if isinstance(config.blur_sigma, tuple) else (config.blur_sigma,) * 2
        place, chance = torch.rand(2, len(images), device=images.device)
        blurred = blur(images, low + (high - low) * place, config.blur_kernel_size)
        images = torch.where(chance[:, None, None, None] < config.blur_prob, blurred, images)
    return resize(images, size)


def enlarge(images: Tensor, size: Size, bicubic: bool = False) -> Tensor:
    """By default repeat pixels, so that an upsampler sees exactly what the stage before it generated."""
    if bicubic:
        return F.interpolate(images.float(), size, mode="bicubic", antialias=True).to(images.dtype)
    return F.interpolate(images, size, mode="nearest-exact")


def blur(images: Tensor, sigmas: Tensor, kernel_size: int) -> Tensor:
    """A Gaussian blur with one deviation per picture."""
    reach, (height, width) = kernel_size // 2, images.shape[2:]
    offsets = torch.arange(-reach, reach + 1, device=images.device)
    taps = (-0.5 * (offsets[:, None] / sigmas) ** 2).softmax(0)[..., None, None, None].to(images.dtype)
    padded = F.pad(images, (reach,) * 4, mode="replicate")
    rows = torch.stack([tap * padded[:, :, i : i + height] for i, tap in enumerate(taps)]).sum(0)
    return torch.stack([tap * rows[..., i : i + width] for i, tap in enumerate(taps)]).sum(0)
