"""Classifier-free guidance (Ho and Salimans, 2022), and the thresholds that keep its result in range."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from numbers import Real

import torch
from torch import Tensor

from .errors import InputError
from .options import SchedulerConfig


@dataclass(frozen=True)
class Guidance:
    """Both passes run as one batch: the conditional half, then the unconditional or negative half."""

    scale: float = 1.0
    rescale: float = 0.0  # How far to restore the conditional spread: Lin et al. (2024), equation 16.

    def __post_init__(self) -> None:
        if not isinstance(self.scale, Real) or not math.isfinite(self.scale):
            raise InputError(f"cond_scale is {self.scale!r}, but should be a finite number.")
        if not 0 <= self.rescale <= 1:
            raise InputError(f"guidance_rescale is {self.rescale!r}, but should be from 0 to 1.")

    @property
    def active(self) -> bool:
        return self.scale != 1

    def repeat(self, x: Tensor) -> Tensor:
        """An input that both passes share, once per pass."""
        return torch.cat((x, x)) if self.active else x

    def combine(self, both: Tensor) -> Tensor:
        """The guided prediction from the two halves of `both`."""
        if not self.active:
            return both
        conditional, unconditional = both.chunk(2)
        guided = torch.lerp(unconditional, conditional, self.scale)
        if not self.rescale:
            return guided
        axes = tuple(range(1, both.ndim))
        spread, guided_spread = (x.std(axes, correction=0, keepdim=True) for x in (conditional, guided))
        return torch.lerp(guided, guided * spread / guided_spread.clamp_min(1e-8), self.rescale)


UNGUIDED = Guidance()


def static_threshold(clean: Tensor, limit: float = 1.0) -> Tensor:
    return clean.clamp(-limit, limit)


def dynamic_threshold(clean: Tensor, percentile: float = 0.95, most: float | None = None) -> Tensor:
    """Clamp each item at a percentile of its magnitudes, then shrink it to fit (Saharia et al., 2022)."""
    limit = clean.flatten(1).abs().quantile(percentile, dim=1).clamp(1, most)
    limit = limit.reshape(-1, *[1] * (clean.ndim - 1))
    return clean.clamp(-limit, limit) / limit


def own_threshold(config: SchedulerConfig) -> Callable[[Tensor], Tensor] | None:
    """The threshold that a scheduler asks for, if any."""
    limit, percentile = config.clip_sample_range, config.dynamic_thresholding_ratio
    if percentile is not None:
        return partial(dynamic_threshold, percentile=percentile, most=limit)
    return partial(static_threshold, limit=limit) if limit else None
