"""What a student of a few DDIM steps learns from a guided teacher of many.

As in progressive distillation (Salimans and Ho, 2022; Meng et al., 2023), the target is the clean estimate
with which one step lands where several of the teacher's do. Here the student trains only at the timesteps
that it will visit, and on the samples that its own earlier steps made, so one round is enough.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .options import ObjectiveName
from .sampling import CLEAN, SAMPLERS, Denoiser, Level, Step, ddim, dpmpp_2m
from .scheduler import NoiseScheduler

# An error in predicted noise reaches the clean estimate divided by alpha. Kandinsky starts at this alpha.
_LEAST_ALPHA = 0.04


class Examples(NamedTuple):
    """Each has a row for every item at the student's first step, then at its second, and so on."""

    noisy: Tensor
    times: Tensor
    previous: Tensor  # The student's estimate in the step before, or zeros.
    target: Tensor


def student_times(scheduler: NoiseScheduler, objective: ObjectiveName, count: int) -> list[int]:
    """The timesteps of a student, from the noisiest. A short schedule may have fewer than `count`."""
    least = _LEAST_ALPHA if objective == "noise" else 0
    first = max(int((scheduler.host_tables["alpha"] >= least).sum()) - 1, 0)
    return [level.t for level in _divided(scheduler, _level(scheduler, first), CLEAN, count)[:-1]]


@torch.no_grad()
def examples(
    student: Denoiser,
    teacher: Denoiser,
    scheduler: NoiseScheduler,
    noise: Tensor,
    times: Sequence[int],
    substeps: int,
) -> Examples:
    """Follow the student from `noise` through `times`, where -1 is the clean sample.

    From each of its samples, the teacher takes `substeps` steps to the next of those times.
    """
    x, previous, rows = noise, torch.zeros_like(noise), []
    for now, to in pairwise(_level(scheduler, t) for t in times):
        t = torch.full((len(x),), now.t, device=x.device)
        reached = _solve(teacher, _divided(scheduler, now, to, substeps), x, previous)
        kept = to.sigma / now.sigma
        rows.append((x, t, previous, (reached - kept * x) / (to.alpha - kept * now.alpha)))
        if to.t != times[-1]:
            previous, _ = student(x, t, previous)
            x = ddim(Step(now, to, x, previous, None, None, partial(torch.zeros_like, x)))
    return Examples(*map(torch.cat, zip(*rows, strict=True)))


def distance(estimate: Tensor, target: Tensor, threshold: Callable[[Tensor], Tensor] | None = None) -> Tensor:
    """The mean absolute error after the sampler's `threshold`, whose gradient is passed straight through.

    Under a squared error, or one that punished overshooting the clamp, flat backgrounds would stay noisy.
    """
    if threshold:
        estimate, target = threshold(estimate.detach()) + (estimate - estimate.detach()), threshold(target)
    return (estimate - target).abs().mean()


def on_one_path(
    sampler: str, scheduler: NoiseScheduler, counts: Sequence[int], shape: Sequence[int]
) -> Callable[[Step], Tensor]:
    """The sampler with the same fresh noise for all those `counts` of steps, so that their results compare.

    The noise of a step is the increment of one Brownian path, whose time is the signal-to-noise ratio.
    """
    times = sorted({t for count in counts for t in scheduler.sampling_times(count)}, reverse=True)
    snr, place, path = scheduler.host_tables["snr"], torch.zeros(shape, device=scheduler.betas.device), {}
    for t, elapsed in zip(times, np.diff(snr[times], prepend=0), strict=True):
        path[t] = place = place + elapsed**0.5 * torch.randn_like(place)

    def noise(now: int, to: int) -> Tensor:
        return (path[to] - path[now]) / (snr[to] - snr[now]) ** 0.5

    return lambda step: SAMPLERS[sampler](step._replace(noise=partial(noise, step.now.t, step.to.t)))


def _solve(denoise: Denoiser, levels: Sequence[Level], x: Tensor, clean: Tensor) -> Tensor:
    before = None
    for now, to in pairwise(levels):
        clean, _ = denoise(x, torch.full((len(x),), now.t, device=x.device), clean)
        x = dpmpp_2m(Step(now, to, x, clean, None, before, partial(torch.zeros_like, x)))
        before = now, clean
    return x


def _divided(scheduler: NoiseScheduler, now: Level, to: Level, count: int) -> list[Level]:
    """Both ends and the levels between, at even angles from signal to noise, whatever the schedule."""
    angles = np.arctan2(scheduler.host_tables["sigma"], scheduler.host_tables["alpha"])
    wanted = np.linspace(angles[now.t], np.arctan2(to.sigma, to.alpha), count, endpoint=False)[1:]
    times = {now.t, to.t, *(int(np.abs(angles - angle).argmin()) for angle in wanted)}
    return [_level(scheduler, t) for t in sorted(times, reverse=True)]


def _level(scheduler: NoiseScheduler, t: int) -> Level:
    alpha, sigma = scheduler.host_tables["alpha"], scheduler.host_tables["sigma"]
    return CLEAN if t == CLEAN.t else Level(t, float(alpha[t]), float(sigma[t]))
