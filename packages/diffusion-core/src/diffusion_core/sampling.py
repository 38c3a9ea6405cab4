"""The step rules, whose coefficients are host floats, and the one sampler loop with its inverse."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from .checks import check_tensor
from .errors import Cancelled, InputError, unknown_name
from .layers import widen
from .scheduler import NoiseScheduler
from .seeds import Generators, item_generators, randn

# (noisy, timesteps, previous clean estimate) -> (clean estimate, variance mix or None).
# The mix places the log variance between the posterior's (0) and log beta (1).
Denoiser = Callable[[Tensor, Tensor, Tensor | None], tuple[Tensor, Tensor | None]]


class Level(NamedTuple):
    """A timestep, at which x = alpha clean + sigma noise."""

    t: int
    alpha: float
    sigma: float

    @property
    def half_log_snr(self) -> float:
        return math.log(self.alpha / self.sigma)


CLEAN = Level(-1, 1.0, 0.0)
MOST_RESAMPLES = 1000


class Step(NamedTuple):
    """What a step rule is given. It returns the sample at the level `to`, and changes no argument."""

    now: Level
    to: Level  # In the last step, its alpha is 1 and its sigma is 0.
    noisy: Tensor  # The sample at the level `now`.
    clean: Tensor  # The model's estimate of the clean sample, after guidance and thresholding.
    variance_mix: Tensor | None  # A learned variance, from the posterior's (0) to beta (1).
    before: tuple[Level, Tensor] | None  # The last step's level and clean estimate, on this trajectory.
    noise: Callable[[], Tensor]  # Draws standard normal noise from the caller's generators.
    eta: float | None = None  # The share of fresh noise, if the caller asked for one.


Sampler = str | Callable[[Step], Tensor]  # The name of one of our step rules, or a user's own.


def added_variance(earlier: Level, later: Level) -> float:
    """The variance that the forward process adds between two levels: beta, for neighbours."""
    return 1 - (later.alpha / earlier.alpha) ** 2


def _mean_and_deviation(step: Step, eta: float) -> tuple[Tensor, float]:
    """Song et al. (2021), equations 12 and 16. With eta = 1 this is the posterior."""
    now, to = step.now, step.to
    deviation = eta * to.sigma / now.sigma * math.sqrt(added_variance(to, now))
    kept = math.sqrt(max(to.sigma**2 - deviation**2, 0)) / now.sigma
    return (kept * step.noisy).add_(step.clean, alpha=to.alpha - kept * now.alpha), deviation


def ddim(step: Step, eta: float = 0.0) -> Tensor:
    mean, deviation = _mean_and_deviation(step, eta)
    return mean.add_(step.noise(), alpha=deviation) if deviation else mean


def ddpm(step: Step, eta: float = 1.0) -> Tensor:
    """Ancestral sampling. A learned variance lies between the posterior's and beta, for any stride."""
    if step.variance_mix is None or step.to == CLEAN:
        return ddim(step, eta)
    mean, deviation = _mean_and_deviation(step, eta)
    return mean + deviation * (step.now.sigma / step.to.sigma) ** step.variance_mix * step.noise()


def dpmpp_2m(step: Step, eta: float = 0.0) -> Tensor:
    """Lu et al. (2022), algorithm 2: DDIM on an estimate extrapolated to the middle of the step."""
    if step.before is None or step.to == CLEAN:
        return ddim(step, eta)
    level, estimate = step.before
    ahead = step.to.half_log_snr - step.now.half_log_snr
    behind = step.now.half_log_snr - level.half_log_snr
    return ddim(step._replace(clean=step.clean.lerp(estimate, -ahead / (2 * behind))), eta)


SAMPLERS: dict[str, Callable[..., Tensor]] = {
    "ddpm": ddpm,
    "ddim": ddim,
    "dpmpp_2m": dpmpp_2m,
    "dpmpp_2m_sde": partial(dpmpp_2m, eta=1.0),
}


class Inpainting(NamedTuple):
    """RePaint (Lugmayr et al., 2022): each step is taken `resample_times` times, to blend the hole in."""

    known: Tensor
    keep: Tensor  # True where `known` stays; broadcasts against it.
    resample_times: int = 5


class Progress(NamedTuple):
    """What a callback is told after each step."""

    stage: str  # "prior", "unet1", "unet2" and so on; empty in the bare loop.
    step: int  # From 1 to `steps`. Under `max_batch_size`, each chunk of the batch counts anew.
    steps: int
    t: int  # The timestep at which the model has just run.
    sample: Tensor  # After the step, in the space that is diffused, such as latents.
    estimate: Tensor  # The model's estimate of the clean sample, in that space.
    items: range  # The items of the caller's batch that this chunk holds.
    preview: Callable[[], Tensor]  # Decodes the estimate: to images, or in the prior to CLIP embeddings.


Callback = Callable[[Progress], object]  # Returning `False` cancels.


def for_stage(
    callback: Callback | None, stage: str, items: range, decode: Callable[[Tensor], Tensor]
) -> Callback | None:
    """The callback that a model hands to the loop: it adds what only the model knows."""
    if not callable(callback):
        return callback
    return lambda now: callback(now._replace(stage=stage, items=items, preview=partial(decode, now.estimate)))


def default_sampler(scheduler: NoiseScheduler, timesteps: int | None) -> str:
    return "ddpm" if timesteps in (None, scheduler.num_timesteps) else "ddim"


@torch.no_grad()
def sample(
    denoise: Denoiser,
    scheduler: NoiseScheduler,
    start: Tensor | Sequence[int],
    *,
    sampler: Sampler | None = None,
    timesteps: int | None = None,
    eta: float | None = None,
    generator: Generators = None,
    inpainting: Inpainting | None = None,
    progress: bool = False,
    callback: Callback | None = None,
    last_denoise: Denoiser | None = None,
    fixed_noise: bool = False,
) -> Tensor:
    """Go from `start`, noise or its shape, to a clean sample in `timesteps` calls of `denoise`.

    `sampler` is a name, or a function from a `Step` to the next sample. `eta`, from 0 to 1, replaces the
    sampler's own share of fresh noise in each step. `callback` gets a `Progress` after each step, and
    can return `False` to raise `Cancelled`. `last_denoise` takes the last step in place of `denoise`.
    With `fixed_noise`, what inpainting keeps gets the starting noise at every step, as in Kandinsky.
    """
    rule = _step_rule(sampler or default_sampler(scheduler, timesteps), eta)
    repeats = inpainting.resample_times if inpainting else 1
    if not 1 <= repeats <= MOST_RESAMPLES:
        raise InputError(
            f"inpaint_resample_times is {repeats}, but should be at least 1, and at most {MOST_RESAMPLES:,}."
        )
    device = scheduler.betas.device
    shape = start.shape if isinstance(start, Tensor) else start
    noise = partial(randn, shape, item_generators(generator, shape[0]), device)

    x = first = widen(start) if isinstance(start, Tensor) else noise()
    clean: Any = None
    before = None
    strides = even_strides(scheduler, timesteps)
    for step, (now, to) in enumerate(tqdm(strides, "sampling", leave=False, disable=not progress), start=1):
        if last_denoise and to == CLEAN:
            denoise = last_denoise
        for repeat in range(1 if to == CLEAN else repeats):
            if repeat:
                x = now.alpha / to.alpha * x + math.sqrt(added_variance(to, now)) * noise()
                before = None
            if inpainting and not (fixed_noise and step == 1):
                added = first if fixed_noise else noise()
                x = torch.where(inpainting.keep, now.alpha * inpainting.known + now.sigma * added, x)
            clean, variance_mix = denoise(x, torch.full((len(x),), now.t, device=x.device), clean)
            moved = rule(Step(now, to, x, clean, variance_mix, before, noise, eta))
            x, before = check_tensor("The sampler's result", moved, x.shape), (now, clean)
        _report(callback, step, len(strides), now, x, clean)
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
    callback: Callback | None = None,
) -> Tensor:
    """The noise from which DDIM, with as many `timesteps`, returns to `clean`.

    Each step is solved by fixed-point iteration; the usual inversion stops after the first.
    """
    x, strides = widen(clean), even_strides(scheduler, timesteps)[::-1]
    for step, (now, to) in enumerate(tqdm(strides, "inverting", leave=False, disable=not progress), start=1):
        goal = x
        for _ in range(iterations):
            clean, _ = denoise(x, torch.full((len(x),), now.t, device=x.device), clean)
            x = x + goal - ddim(Step(now, to, x, clean, None, None, partial(torch.zeros_like, x)))
        _report(callback, step, len(strides), now, x, clean)
    return x


def _report(callback: Callback | None, step: int, steps: int, now: Level, x: Tensor, clean: Tensor) -> None:
    if callback is None:
        return
    if not callable(callback):
        raise InputError(f"callback is {callback!r:.60}, but should be a function that takes a Progress.")
    if callback(Progress("", step, steps, now.t, x, clean, range(len(x)), lambda: clean)) is False:
        raise Cancelled(f"The callback cancelled after step {step} of {steps}.")


def _step_rule(sampler: Sampler, eta: float | None) -> Callable[[Step], Tensor]:
    if eta is not None and not 0 <= eta <= 1:
        raise InputError(f"eta is {eta}, but should be from 0 to 1.")
    if callable(sampler):
        return sampler
    if not isinstance(sampler, str) or sampler not in SAMPLERS:
        raise InputError(unknown_name("sampler", sampler, SAMPLERS))
    return SAMPLERS[sampler] if eta is None else partial(SAMPLERS[sampler], eta=eta)


def even_strides(scheduler: NoiseScheduler, count: int | None) -> list[tuple[Level, Level]]:
    """`count` strides from noise to the clean sample: even ones, unless the scheduler spaces them."""
    total = scheduler.num_timesteps
    count = total if count is None else count
    if not isinstance(count, int | np.integer) or not 1 <= count <= total:
        raise InputError(f"timesteps is {count!r}, but should be a whole number from 1 to {total}.")
    alpha, sigma = scheduler.host_tables["alpha"], scheduler.host_tables["sigma"]
    times = scheduler.sampling_times(count)
    return list(pairwise([*(Level(t, float(alpha[t]), float(sigma[t])) for t in times), CLEAN]))


def in_chunks(
    run: Callable[..., Tensor], batch: int, max_batch_size: int | None, device: torch.device, *per_item: Any
) -> Tensor:
    """Join `run(items, *slices)` over chunks of the batch. Named tuples are sliced field by field."""
    if batch < 1:
        raise InputError("The batch is empty, but should hold at least one item.")
    size = batch if max_batch_size is None else max_batch_size
    if size < 1:
        raise InputError(f"max_batch_size is {size}, but should be at least 1.")

    def sliced(x: Any, rows: slice) -> Any:
        if isinstance(x, tuple):
            return type(x)(*(sliced(field, rows) for field in x))
        return x[rows].to(device) if isinstance(x, Tensor) else x[rows] if isinstance(x, Sequence) else x

    chunks = (slice(start, start + size) for start in range(0, batch, size))
    return torch.cat([run(*(sliced(x, rows) for x in (range(batch), *per_item))) for rows in chunks])
