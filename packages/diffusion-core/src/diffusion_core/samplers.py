"""Step rules: each takes a sample from one noise level to the next. Their coefficients are host floats."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import Tensor


class Level(NamedTuple):
    """A timestep, at which x = alpha clean + sigma noise."""

    t: int
    alpha: float
    sigma: float

    @property
    def half_log_snr(self) -> float:
        return math.log(self.alpha / self.sigma)


CLEAN = Level(-1, 1.0, 0.0)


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
