"""Keeping an estimate of the clean picture within [-1, 1]."""

from torch import Tensor


def static_threshold(clean: Tensor) -> Tensor:
    return clean.clamp(-1, 1)


def dynamic_threshold(clean: Tensor, percentile: float = 0.95) -> Tensor:
    """Clamp each item at a percentile of its magnitudes, then shrink it to fit (Saharia et al., 2022)."""
    limit = clean.flatten(1).abs().quantile(percentile, dim=1).clamp_min(1)
    limit = limit.reshape(-1, *[1] * (clean.ndim - 1))
    return clean.clamp(-limit, limit) / limit
