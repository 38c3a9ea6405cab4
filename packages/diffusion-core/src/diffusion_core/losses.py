"""What a network is trained to output (the noise, the clean sample or v), and the elementwise losses."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .scheduler import NoiseScheduler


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
