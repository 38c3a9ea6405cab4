"""The one sampler loop, for tensors of any rank, and its inverse."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from .errors import InputError, unknown_name
from .layers import widen
from .samplers import CLEAN, SAMPLERS, Level, Step, added_variance, ddim
from .scheduler import NoiseScheduler
from .seeds import Generators, item_generators, randn

# (noisy, timesteps, previous clean estimate) -> (clean estimate, variance mix or None).
# The mix places the log variance between the posterior's (0) and log beta (1).
Denoiser = Callable[[Tensor, Tensor, Tensor | None], tuple[Tensor, Tensor | None]]


class Inpainting(NamedTuple):
    """RePaint (Lugmayr et al., 2022): each step is taken `resample_times` times, to blend the hole in."""

    known: Tensor
    keep: Tensor  # True where `known` stays; broadcasts against it.
    resample_times: int = 5


def default_sampler(scheduler: NoiseScheduler, timesteps: int | None) -> str:
    return "ddpm" if timesteps in (None, scheduler.num_timesteps) else "ddim"


@torch.no_grad()
def sample(
    denoise: Denoiser,
    scheduler: NoiseScheduler,
    start: Tensor | Sequence[int],
    *,
    sampler: str | None = None,
    timesteps: int | None = None,
    eta: float | None = None,
    generator: Generators = None,
    inpainting: Inpainting | None = None,
    progress: bool = False,
) -> Tensor:
    """Go from `start`, noise or its shape, to a clean sample in `timesteps` calls of `denoise`.

    `eta`, from 0 to 1, replaces the sampler's own share of fresh noise in each step.
    """
    rule = _step_rule(sampler or default_sampler(scheduler, timesteps), eta)
    repeats = inpainting.resample_times if inpainting else 1
    if repeats < 1:
        raise InputError(f"inpaint_resample_times is {repeats}, but should be at least 1.")
    device = scheduler.betas.device
    shape = start.shape if isinstance(start, Tensor) else start
    noise = partial(randn, shape, item_generators(generator, shape[0], device), device)

    x = widen(start) if isinstance(start, Tensor) else noise()
    clean, before = None, None
    for now, to in tqdm(_strides(scheduler, timesteps), "sampling", leave=False, disable=not progress):
        for repeat in range(1 if to == CLEAN else repeats):
            if repeat:
                x = now.alpha / to.alpha * x + math.sqrt(added_variance(to, now)) * noise()
                before = None
            if inpainting:
                x = torch.where(inpainting.keep, now.alpha * inpainting.known + now.sigma * noise(), x)
            clean, variance_mix = denoise(x, _times(x, now), clean)
            x = rule(Step(now, to, x, clean, variance_mix, before, noise))
            before = now, clean
    return torch.where(inpainting.keep, inpainting.known, x) if inpainting else x


@torch.no_grad()
def invert(
    denoise: Denoiser,
    scheduler: NoiseScheduler,
    clean: Tensor,
    *,
    timesteps: int | None = None,
    iterations: int = 3,
    progress: bool = False,
) -> Tensor:
    """The noise from which DDIM, with as many `timesteps`, returns to `clean`.

    Each step is solved by fixed-point iteration; the usual inversion stops after the first.
    """
    x = widen(clean)
    for now, to in tqdm(_strides(scheduler, timesteps)[::-1], "inverting", leave=False, disable=not progress):
        goal = x
        for _ in range(iterations):
            clean, _ = denoise(x, _times(x, now), clean)
            x = x + goal - ddim(Step(now, to, x, clean, None, None, partial(torch.zeros_like, x)))
    return x


def noise_error_gain(scheduler: NoiseScheduler, timesteps: int | None) -> float:
    """The factor by which the first step magnifies an error in predicted noise."""
    now, to = _strides(scheduler, timesteps)[0]
    return to.alpha * now.sigma / now.alpha - to.sigma


def _step_rule(sampler: str, eta: float | None) -> Callable[[Step], Tensor]:
    if sampler not in SAMPLERS:
        raise InputError(unknown_name("sampler", sampler, SAMPLERS))
    if eta is not None and not 0 <= eta <= 1:
        raise InputError(f"eta is {eta}, but should be from 0 to 1.")
    return SAMPLERS[sampler] if eta is None else partial(SAMPLERS[sampler], eta=eta)


def _strides(scheduler: NoiseScheduler, count: int | None) -> list[tuple[Level, Level]]:
    """`count` even strides from the last timestep to the clean sample."""
    total = scheduler.num_timesteps
    count = total if count is None else count
    if not isinstance(count, int | np.integer) or not 1 <= count <= total:
        raise InputError(f"timesteps is {count!r}, but should be a whole number from 1 to {total}.")
    alpha, sigma = scheduler.host_tables["alpha"], scheduler.host_tables["sigma"]
    times = [total * left // count - 1 for left in range(count, 0, -1)]
    return list(pairwise([*(Level(t, float(alpha[t]), float(sigma[t])) for t in times), CLEAN]))


def _times(x: Tensor, level: Level) -> Tensor:
    return torch.full((len(x),), level.t, device=x.device)
