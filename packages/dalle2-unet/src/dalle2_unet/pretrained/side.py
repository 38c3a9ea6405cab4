"""A small conditional Unet beside a large pretrained one, for data that the large one does not know.

An image costs it a small part of what it costs the base, so on a small budget it learns from many more.
"""

import torch
from torch import Tensor, nn

from diffusion_core.backbone import Condition, conditioned
from diffusion_core.config import stated
from diffusion_core.diffusion import Diffusion
from diffusion_core.scheduler import NoiseScheduler, at

from ..conditioning import Prepared
from ..config.unet import UnetConfig
from ..unet import Unet

_BANDS = 10  # Of noise levels, each with its own share.
_MEMORY = 0.97  # Both networks keep learning, so older comparisons of them fade by this much per new one.


class SideNetwork(nn.Module):
    """It predicts the clean image on a schedule of its own, and meets the base at equal noise levels.

    Where the data is unlike the base's, the small Unet may be the better denoiser, above all of the layout
    and the colours. So each band of noise levels mixes the two, by the share that has given the least error.
    """

    sums: Tensor  # (2, bands): the numerator and the denominator of each share's least-squares fit.

    def __init__(self, config: UnetConfig) -> None:
        super().__init__()
        self.unet = Unet(**stated(config))
        self.diffusion = Diffusion(NoiseScheduler("cosine", min_snr_gamma=20, min_snr_offset=1), "x0")
        self.register_buffer("sums", torch.zeros(2, _BANDS))

    def loss(self, condition: Condition, clean: Tensor) -> Tensor:
        return self.diffusion.loss(conditioned(self.unet, condition, clean.shape[1]), clean)

    def forward(self, noisy: Tensor, snr: Tensor, base: Tensor, prepared: Prepared) -> Tensor:
        """The mix of its clean estimates with `base`, which holds the base's."""
        times, band = self._level(snr)
        numerator, denominator = self.sums.float()
        share = at((numerator / denominator.clamp_min(1e-12)).clamp(0, 1), band, noisy)
        return torch.lerp(base, self.unet(noisy, times, condition=prepared).float(), share)

    @torch.no_grad()
    def compare(self, noisy: Tensor, snr: Tensor, base: Tensor, clean: Tensor, embed: Tensor) -> None:
        """Note how far the true images lie from the base's estimates towards its own unconditional ones."""
        times, band = self._level(snr)
        towards = self.unet(noisy, times, image_embed=embed, image_cond_drop_prob=1).float() - base
        products = torch.stack(((clean - base) * towards, towards**2)).flatten(2).mean(2)
        self.sums.mul_(_MEMORY).index_add_(1, band, products.nan_to_num(0, 0, 0).to(self.sums.dtype))

    def _level(self, snr: Tensor) -> tuple[Tensor, Tensor]:
        """The timesteps that have these signal-to-noise ratios here, and their bands."""
        own = self.diffusion.scheduler
        times = torch.searchsorted(-own.snr, -snr).clamp_max(own.num_timesteps - 1)
        return times, times * _BANDS // own.num_timesteps
