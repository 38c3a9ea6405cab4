"""Beta schedules: the variance added at each timestep, in float64 on the host."""

from collections.abc import Callable

import numpy as np

from .options import Schedule

# A beta of 1 would leave no signal to divide by; short schedules reach it.
MAX_BETA = 0.999


def _cosine(timesteps: int) -> np.ndarray:
    """Nichol and Dhariwal (2021), equation 17."""
    signal = np.cos((np.linspace(0, 1, timesteps + 1) + 0.008) / 1.008 * np.pi / 2) ** 2
    return 1 - signal[1:] / signal[:-1]


def _stretched(ramp: np.ndarray, power: int = 1) -> np.ndarray:
    """Map a ramp on [0, 1] to DDPM's range of betas, scaled so that any length adds as much noise."""
    first, last = (np.array([1e-4, 0.02]) * 1000 / len(ramp)) ** (1 / power)
    return (first + (last - first) * ramp) ** power


SCHEDULES: dict[str, Callable[[int], np.ndarray]] = {
    "cosine": _cosine,
    "linear": lambda timesteps: _stretched(np.linspace(0, 1, timesteps)),
    "quadratic": lambda timesteps: _stretched(np.linspace(0, 1, timesteps), power=2),
    "sigmoid": lambda timesteps: _stretched(1 / (1 + np.exp(-np.linspace(-6, 6, timesteps)))),
    "jsd": lambda timesteps: 1 / np.arange(timesteps, 0, -1),
}


def beta_schedule(name: Schedule, timesteps: int) -> np.ndarray:
    return np.minimum(SCHEDULES[name](timesteps), MAX_BETA)
