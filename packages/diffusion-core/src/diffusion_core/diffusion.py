"""A network's objective, training loss and denoiser, shared by the prior and each stage of the decoder."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .checks import warn_once
from .guidance import UNGUIDED, Guidance, own_threshold
from .layers import widen
from .options import ObjectiveName
from .ranks import coin
from .sampling import Denoiser, even_strides
from .scheduler import NoiseScheduler, at

# (noisy, timesteps, self-conditioning estimate or None) -> output, closed over its prepared condition.
# Inputs arrive in fp32 or better; the network casts them to its own dtype.
Network = Callable[[Tensor, Tensor, Tensor | None], Tensor]

# Above this gain, an error of 1% in the predicted noise moves the sample by a standard deviation.
MAX_NOISE_ERROR_GAIN = 100
# Below this SNR an input tells too little of its image, and a perceptual loss would only invent detail.
MIN_PERCEPTUAL_SNR = 0.1


class Objective(NamedTuple):
    target: Callable[[NoiseScheduler, Tensor, Tensor, Tensor], Tensor]  # from clean, t, noise
    to_clean: Callable[[NoiseScheduler, Tensor, Tensor, Tensor], Tensor]  # from noisy, t, output
    gain: Callable[[Tensor], Tensor | float]  # squared error of the output per that of x0, from the SNR


# v is from Salimans and Ho (2022).
OBJECTIVES: dict[str, Objective] = {
    "noise": Objective(
        lambda _, clean, t, noise: noise, NoiseScheduler.predict_start_from_noise, lambda snr: snr
    ),
    "x0": Objective(lambda _, clean, t, noise: clean, lambda _, noisy, t, output: output, lambda snr: 1.0),
    "v": Objective(NoiseScheduler.calculate_v, NoiseScheduler.predict_start_from_v, lambda snr: snr + 1),
}


LOSSES: dict[str, Callable[..., Tensor]] = {"l1": F.l1_loss, "l2": F.mse_loss, "huber": F.smooth_l1_loss}


def gaussian_kl(gap: Tensor, log_variance: Tensor, model_log_variance: Tensor) -> Tensor:
    """KL(true || model) in nats, between Gaussians whose means are `gap` apart."""
    log_ratio = log_variance - model_log_variance
    return 0.5 * (log_ratio.expm1() - log_ratio + gap**2 * torch.exp(-model_log_variance))


def gaussian_nll(x: Tensor, mean: Tensor, log_variance: Tensor) -> Tensor:
    return 0.5 * (math.log(2 * math.pi) + log_variance + (x - mean) ** 2 * torch.exp(-log_variance))


def pixel_nll(x: Tensor, mean: Tensor, log_variance: Tensor) -> Tensor:
    """Negative log mass of the 8-bit bin around `x` in [-1, 1]: Ho et al. (2020), equation 13."""
    precision = torch.exp(-0.5 * log_variance)
    below = torch.where(x < -0.999, 0.0, torch.special.ndtr((x - mean - 1 / 255) * precision))
    above = torch.where(x > 0.999, 1.0, torch.special.ndtr((x - mean + 1 / 255) * precision))
    return -(above - below).clamp_min(1e-12).log()


class Diffusion(nn.Module):
    """The loss and denoiser for a network. With `learned_variance`, half of axis 1 is the variance."""

    def __init__(
        self,
        scheduler: NoiseScheduler,
        objective: ObjectiveName,
        *,
        self_cond: bool = False,
        learned_variance: bool = False,
        constrain_variance: bool = False,
        vb_loss_weight: float = 0.001,
        pixels: bool = True,
    ) -> None:
        super().__init__()
        self.scheduler = scheduler
        self.objective = objective
        self.self_cond = self_cond
        self.learned_variance = learned_variance
        self.constrain_variance = constrain_variance
        self.vb_loss_weight = vb_loss_weight
        self.pixels = pixels
        # Each clean estimate's distance from its target, which is added to the loss.
        self.perceptual: Callable[[Tensor, Tensor], Tensor] | None = None

    def loss(
        self,
        network: Network,
        clean: Tensor,
        *,
        times: Tensor | None = None,
        noise: Tensor | None = None,
        teacher: Network | None = None,
    ) -> Tensor:
        """With a frozen `teacher`, the target is its prediction from the same noisy input."""
        scheduler, objective = self.scheduler, OBJECTIVES[self.objective]
        clean = widen(clean)
        t = scheduler.sample_random_times(len(clean)) if times is None else times
        noise = torch.randn_like(clean) if noise is None else noise
        noisy = scheduler.q_sample(clean, t, noise)

        previous = None
        if self.self_cond and coin(0.5):
            with torch.no_grad():
                previous, _ = self.denoiser(network)(noisy, t, None)
            torch.clear_autocast_cache()  # Else the weights cast without gradients would be used again.

        prediction, variance_mix = self._split(network(noisy, t, previous))
        if teacher is None:
            target = objective.target(scheduler, clean, t, noise)
        else:
            target, _ = self._split(teacher(noisy, t, previous).detach())
        errors = LOSSES[scheduler.config.loss_type](prediction, target, reduction="none")
        loss = (errors.flatten(1).mean(1) * self._weights(t)).mean()
        if not self.perceptual and variance_mix is None:
            return loss
        estimate = objective.to_clean(scheduler, noisy, t, prediction)
        if self.perceptual:
            is_clear = at(scheduler.snr, t, clean) > MIN_PERCEPTUAL_SNR
            loss = loss + self.perceptual(torch.where(is_clear, estimate, clean), clean).mean()
        if variance_mix is not None:
            bits = self._variational_bits(clean, noisy, t, estimate.detach(), variance_mix)
            loss = loss + self.vb_loss_weight * bits
        return loss

    def denoiser(
        self,
        network: Network,
        guidance: Guidance = UNGUIDED,
        threshold: Callable[[Tensor], Tensor] | None = None,
    ) -> Denoiser:
        """The callable that the sampler loop takes. Under guidance, `network` gets the batch twice.

        Without a `threshold`, it takes the scheduler's own.
        """
        to_clean, config = OBJECTIVES[self.objective].to_clean, self.scheduler.config
        threshold = threshold or own_threshold(config)

        def denoise(noisy: Tensor, t: Tensor, previous: Tensor | None) -> tuple[Tensor, Tensor | None]:
            batch = len(noisy)
            noisy, t = guidance.repeat(noisy), guidance.repeat(t)
            previous = guidance.repeat(previous) if self.self_cond and previous is not None else None
            prediction, variance_mix = self._split(network(noisy, t, previous))
            clean = guidance.combine(to_clean(self.scheduler, noisy, t, prediction))
            # A variance cannot be extrapolated: it comes from the conditional pass.
            variance_mix = None if variance_mix is None else variance_mix[:batch]
            if config.fixed_variance:
                variance_mix = torch.ones_like(clean) if config.fixed_variance == "large" else None
            return threshold(clean) if threshold else clean, variance_mix

        return denoise

    def _split(self, output: Tensor) -> tuple[Tensor, Tensor | None]:
        output = widen(output)
        if not self.learned_variance:
            return output, None
        prediction, variance = output.chunk(2, dim=1)
        mix = (variance + 1) / 2
        return prediction, mix.sigmoid() if self.constrain_variance else mix

    def _weights(self, t: Tensor) -> Tensor:
        """P2 (Choi et al., 2022) times min-SNR (Hang et al., 2023); both are 1 by default."""
        config, snr = self.scheduler.config, self.scheduler.snr[t]
        weights = (config.p2_loss_weight_k + snr) ** -config.p2_loss_weight_gamma
        if config.min_snr_gamma is None:
            return weights
        capped = (snr + config.min_snr_offset).clamp_max(config.min_snr_gamma)
        return weights * capped / OBJECTIVES[self.objective].gain(snr)

    def _variational_bits(
        self, clean: Tensor, noisy: Tensor, t: Tensor, estimate: Tensor, variance_mix: Tensor
    ) -> Tensor:
        """Nichol and Dhariwal (2021), equations 4 to 6 and 15, in bits per dimension."""
        true_mean, _, true_log_variance = self.scheduler.q_posterior(clean, noisy, t)
        mean, _, _ = self.scheduler.q_posterior(estimate, noisy, t)
        log_beta = at(self.scheduler.betas, t, clean).log()
        log_variance = true_log_variance + variance_mix * (log_beta - true_log_variance)
        kl = gaussian_kl(true_mean - mean, true_log_variance, log_variance)
        nll = (pixel_nll if self.pixels else gaussian_nll)(clean, mean, log_variance)
        return torch.where(t == 0, nll.flatten(1).mean(1), kl.flatten(1).mean(1)).mean() / math.log(2)


def warn_if_unstable(diffusion: Diffusion, timesteps: int | None) -> None:
    """For sampling without a threshold, where nothing bounds the estimate made from pure noise."""
    if own_threshold(diffusion.scheduler.config):
        return
    now, to = even_strides(diffusion.scheduler, timesteps)[0]
    gain = to.alpha * now.sigma / now.alpha - to.sigma  # How far the first step magnifies an error.
    if diffusion.objective == "noise" and gain > MAX_NOISE_ERROR_GAIN:
        warn_once(
            diffusion,
            "This model predicts noise and is not clamped, so with this few steps its first error can "
            "ruin the sample. Sample with more timesteps, or train with predict_v=True.",
        )
