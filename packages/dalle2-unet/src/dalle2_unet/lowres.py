"""The low-resolution picture that an upsampler is given."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .config.decoder import DecoderConfig
from .images import Size, resize


def degrade(pictures: Tensor, size: Size, config: DecoderConfig, blurs: bool) -> Tensor:
    """Shrunk for training, and flawed as a generated picture will be (Ho et al., 2021)."""
    if config.lowres_downsample_first:
        pictures = resize(pictures, size)
    if blurs:
        low, high = config.blur_sigma if isinstance(config.blur_sigma, tuple) else (config.blur_sigma,) * 2
        place, chance = torch.rand(2, len(pictures), device=pictures.device)
        blurred = blur(pictures, low + (high - low) * place, config.blur_kernel_size)
        pictures = torch.where(chance[:, None, None, None] < config.blur_prob, blurred, pictures)
    return resize(pictures, size)


def enlarge(pictures: Tensor, size: Size) -> Tensor:
    """Repeat pixels, so that an upsampler sees exactly what the stage before it drew."""
    return F.interpolate(pictures, size, mode="nearest-exact")


def blur(pictures: Tensor, sigmas: Tensor, kernel_size: int) -> Tensor:
    """A Gaussian blur with one deviation per picture."""
    reach, (height, width) = kernel_size // 2, pictures.shape[2:]
    offsets = torch.arange(-reach, reach + 1, device=pictures.device)
    taps = (-0.5 * (offsets[:, None] / sigmas) ** 2).softmax(0)[..., None, None, None].to(pictures.dtype)
    padded = F.pad(pictures, (reach,) * 4, mode="replicate")
    rows = torch.stack([tap * padded[:, :, i : i + height] for i, tap in enumerate(taps)]).sum(0)
    return torch.stack([tap * rows[..., i : i + width] for i, tap in enumerate(taps)]).sum(0)
