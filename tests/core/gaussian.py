"""Gaussian data, whose best denoiser is known in closed form."""

from diffusion_core.diffusion import OBJECTIVES
from diffusion_core.scheduler import at

MEAN, STD = 0.3, 0.5


def exact_network(scheduler, objective):
    def network(noisy, t, previous):
        alpha, sigma = at(scheduler.alpha, t, noisy), at(scheduler.sigma, t, noisy)
        residual = (noisy - alpha * MEAN) / (alpha**2 * STD**2 + sigma**2)
        return OBJECTIVES[objective].target(scheduler, MEAN + alpha * STD**2 * residual, t, sigma * residual)

    return network
