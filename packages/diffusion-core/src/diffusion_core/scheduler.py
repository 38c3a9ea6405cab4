"""Beta schedules, the forward process x_t = alpha_t x_0 + sigma_t noise, and the identities that follow."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator
from torch import Tensor, nn
from typing_extensions import Self

from .options import LossType, Schedule, SchedulerConfig

# A beta of 1 would leave no signal to divide by; short schedules reach it.
MAX_BETA = 0.999


def _cosine(timesteps: int) -> np.ndarray:
    """Nichol and Dhariwal (2021), equation 17."""
    signal = np.cos((np.linspace(0, 1, timesteps + 1) + 0.008) / 1.008 * np.pi / 2) ** 2
    return 1 - signal[1:] / signal[:-1]


def _stretched(ramp: np.ndarray, ends: tuple[float, float] | None, power: int = 1) -> np.ndarray:
    """Map a ramp on [0, 1] to betas: by default DDPM's, scaled so that any length adds as much noise."""
    first, last = (np.array(ends) if ends else np.array([1e-4, 0.02]) * 1000 / len(ramp)) ** (1 / power)
    return (first + (last - first) * ramp) ** power


# The variance added at each timestep, in float64 on the host.
SCHEDULES: dict[str, Callable[..., np.ndarray]] = {
    "cosine": lambda count, ends=None: _cosine(count),
    "linear": lambda count, ends=None: _stretched(np.linspace(0, 1, count), ends),
    "quadratic": lambda count, ends=None: _stretched(np.linspace(0, 1, count), ends, power=2),
    "sigmoid": lambda count, ends=None: _stretched(1 / (1 + np.exp(-np.linspace(-6, 6, count))), ends),
    "jsd": lambda count, ends=None: 1 / np.arange(count, 0, -1),
}


class NoiseSchedulerConfig(SchedulerConfig):
    beta_schedule: Schedule = "cosine"
    timesteps: int = Field(1000, ge=1, le=1_000_000)
    loss_type: LossType = "l2"
    p2_loss_weight_gamma: NonNegativeFloat = 0.0
    p2_loss_weight_k: NonNegativeFloat = 1.0
    min_snr_gamma: PositiveFloat | None = None
    min_snr_offset: NonNegativeFloat = 0.0

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min_snr_offset and self.min_snr_gamma is None:
            raise ValueError("min_snr_offset needs min_snr_gamma. Set it.")
        if self.beta_range and self.beta_schedule in ("cosine", "jsd"):
            raise ValueError(f"the {self.beta_schedule} schedule has no beta_range. Leave it out.")
        return self


def at(table: Tensor, t: Tensor, like: Tensor) -> Tensor:
    """Each item's entry of a table over timesteps, shaped to broadcast against `like`."""
    return table[t].reshape(-1, *[1] * (like.ndim - 1))


class NoiseScheduler(nn.Module):
    """Tables over timesteps. They follow a model's device, stay fp32 under casts, and are never saved."""

    betas: Tensor
    alphas_cumprod: Tensor
    alpha: Tensor
    sigma: Tensor
    snr: Tensor
    posterior_variance: Tensor
    posterior_log_variance: Tensor
    posterior_clean_share: Tensor
    posterior_noisy_share: Tensor

    def __init__(
        self,
        beta_schedule: Schedule = "cosine",
        timesteps: int = 1000,
        loss_type: LossType = "l2",
        p2_loss_weight_gamma: float = 0.0,
        p2_loss_weight_k: float = 1.0,
        **options: Any,
    ) -> None:
        super().__init__()
        self.config = NoiseSchedulerConfig(
            beta_schedule=beta_schedule,
            timesteps=timesteps,
            loss_type=loss_type,
            p2_loss_weight_gamma=p2_loss_weight_gamma,
            p2_loss_weight_k=p2_loss_weight_k,
            **options,
        )
        self.num_timesteps = self.config.timesteps
        self.host_tables = _tables(self.config)
        self.fixed_times: tuple[int, ...] = ()  # The only timesteps that a distilled network knows.
        self._place_tables(None)

    def _place_tables(self, device: torch.device | None) -> None:
        for name, table in self.host_tables.items():
            self.register_buffer(name, torch.tensor(table, dtype=torch.float32, device=device), False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._place_tables(fn(self.betas).device)
        return self

    def sample_random_times(self, batch: int) -> Tensor:
        return torch.randint(self.num_timesteps, (batch,), device=self.betas.device)

    def sampling_times(self, count: int) -> list[int]:
        """The `count` timesteps that sampling visits, from the noisiest."""
        if self.fixed_times:
            return list(self.fixed_times)
        total, spacing, index = self.num_timesteps, self.config.timestep_spacing, np.arange(count)
        times: np.ndarray
        if spacing == "even" or count == 1:  # A lone step starts from pure noise under any spacing.
            times = total * (index + 1) // count - 1
        elif spacing == "leading":
            times = index * (total // count)
            times += min(self.config.steps_offset, total - 1 - times[-1])
        elif spacing == "trailing":
            times = np.round(total - index[::-1] * (total / count)) - 1
        elif spacing == "linspace":
            times = np.round(index * ((total - 1) / (count - 1)))
        else:  # Song et al. (2021), appendix D.2, with no timestep twice.
            times = index + np.round((total - count) * (index / (count - 1)) ** 2)
        return [int(t) for t in times[::-1]]

    def q_sample(self, x_start: Tensor, t: Tensor, noise: Tensor | None = None) -> Tensor:
        noise = torch.randn_like(x_start) if noise is None else noise
        return at(self.alpha, t, x_start) * x_start + at(self.sigma, t, x_start) * noise

    def q_posterior(self, x_start: Tensor, x_t: Tensor, t: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Mean, variance and log variance of q(x_{t-1} | x_t, x_0): Ho et al. (2020), equation 7."""
        clean_share, noisy_share = self.posterior_clean_share, self.posterior_noisy_share
        mean = at(clean_share, t, x_t) * x_start + at(noisy_share, t, x_t) * x_t
        return mean, at(self.posterior_variance, t, x_t), at(self.posterior_log_variance, t, x_t)

    def calculate_v(self, x_start: Tensor, t: Tensor, noise: Tensor) -> Tensor:
        return at(self.alpha, t, x_start) * noise - at(self.sigma, t, x_start) * x_start

    def predict_start_from_v(self, x_t: Tensor, t: Tensor, v: Tensor) -> Tensor:
        return at(self.alpha, t, x_t) * x_t - at(self.sigma, t, x_t) * v

    def predict_start_from_noise(self, x_t: Tensor, t: Tensor, noise: Tensor) -> Tensor:
        return (x_t - at(self.sigma, t, x_t) * noise) / at(self.alpha, t, x_t)

    def predict_noise_from_start(self, x_t: Tensor, t: Tensor, x0: Tensor) -> Tensor:
        return (x_t - at(self.alpha, t, x_t) * x0) / at(self.sigma, t, x_t)


def _tables(config: NoiseSchedulerConfig) -> dict[str, np.ndarray]:
    betas = np.minimum(SCHEDULES[config.beta_schedule](config.timesteps, config.beta_range), MAX_BETA)
    signal = np.cumprod(1 - betas)
    signal_before = np.append(1.0, signal[:-1])
    variance = betas * (1 - signal_before) / (1 - signal)
    # The variance is zero at t = 0, so its logarithm takes the value at t = 1.
    positive_variance = np.append(variance[1], variance[1:]) if len(betas) > 1 else betas
    return {
        "betas": betas,
        "alphas_cumprod": signal,
        "alpha": np.sqrt(signal),
        "sigma": np.sqrt(1 - signal),
        "snr": signal / (1 - signal),
        "posterior_variance": variance,
        "posterior_log_variance": np.log(positive_variance),
        "posterior_clean_share": betas * np.sqrt(signal_before) / (1 - signal),
        "posterior_noisy_share": (1 - signal_before) * np.sqrt(1 - betas) / (1 - signal),
    }
