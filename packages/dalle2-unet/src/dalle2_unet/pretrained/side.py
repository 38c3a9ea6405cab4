"""Conditioning a large unconditional model by a small conditional one beside it.

By Bayes' rule, a conditional denoiser is the unconditional one plus a term that points towards the condition.
The base supplies the first. The second is the difference between a small Unet's estimates with and without
the embedding, in which that Unet's blur largely cancels. An image costs it a small part of what it costs the
base, so on a small budget it learns the embedding from many more images than the base could.
"""

import torch
from torch import Tensor, nn

from diffusion_core.backbone import Condition, conditioned, drop
from diffusion_core.config import stated
from diffusion_core.diffusion import Diffusion
from diffusion_core.scheduler import NoiseScheduler, at

from ..conditioning import Prepared
from ..config.unet import UnetConfig
from ..unet import Unet

# The true term shrinks with the noise's variance. The small Unet's errors do not, and would show as a grid.
_FADING_SNR = 4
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

    def prepare(self, condition: Condition, items: int) -> tuple[Prepared, Prepared]:
        """The condition of every row, and that of `items` images without an embedding."""
        assert condition.image_embed is not None
        null = drop(Condition(items, condition.image_embed[:items]), image_prob=1)
        return self.unet.prepare(condition), self.unet.prepare(null)

    def forward(
        self, noisy: Tensor, snr: Tensor, base: Tensor, prepared: tuple[Prepared, Prepared]
    ) -> Tensor:
        """What to add to `base`, the base's clean estimates. There is a result for each guidance pass."""
        times, band = self._level(snr)
        passes = len(prepared[0].modulation) // len(noisy)  # type: ignore[arg-type]
        null = self.unet(noisy, times, condition=prepared[1]).float()
        given = self.unet(noisy.repeat(passes, 1, 1, 1), times.repeat(passes), condition=prepared[0]).float()
        share = at((self.sums[0] / self.sums[1].clamp_min(1e-12)).clamp(0, 1), band, noisy)
        fade = 1 / (1 + snr.view_as(share) / _FADING_SNR)
        given = given.unflatten(0, (passes, -1))
        return torch.lerp(fade * (given - null), given - base, share).flatten(0, 1)

    @torch.no_grad()
    def compare(self, noisy: Tensor, snr: Tensor, base: Tensor, clean: Tensor, null: Prepared) -> None:
        """Note how far from the base's estimates towards its own the true images lie."""
        times, band = self._level(snr)
        towards = self.unet(noisy, times, condition=null).float() - base
        products = torch.stack(((clean - base) * towards, towards**2)).flatten(2).mean(2)
        self.sums.mul_(_MEMORY).index_add_(1, band, products.nan_to_num(0, 0, 0).to(self.sums.dtype))

    def _level(self, snr: Tensor) -> tuple[Tensor, Tensor]:
        """The timesteps that have these signal-to-noise ratios here, and their bands."""
        own = self.diffusion.scheduler
        times = torch.searchsorted(-own.snr, -snr).clamp_max(own.num_timesteps - 1)
        return times, times * _BANDS // own.num_timesteps
