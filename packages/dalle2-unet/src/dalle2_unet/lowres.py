"""The low-resolution picture that an upsampler is given."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .config.decoder import DecoderConfig
from .images import Size, resize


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


def enlarge(images: Tensor, size: Size) -> Tensor:
    """Repeat pixels, so that an upsampler sees exactly what the stage before it generated."""
    return F.interpolate(images, size, mode="nearest-exact")


def blur(images: Tensor, sigmas: Tensor, kernel_size: int) -> Tensor:
    """A Gaussian blur with one deviation per picture."""
    reach, (height, width) = kernel_size // 2, images.shape[2:]
    offsets = torch.arange(-reach, reach + 1, device=images.device)
    taps = (-0.5 * (offsets[:, None] / sigmas) ** 2).softmax(0)[..., None, None, None].to(images.dtype)
    padded = F.pad(images, (reach,) * 4, mode="replicate")
    rows = torch.stack([tap * padded[:, :, i : i + height] for i, tap in enumerate(taps)]).sum(0)
    return torch.stack([tap * rows[..., i : i + width] for i, tap in enumerate(taps)]).sum(0)
