"""What a network is trained to output: the noise, the clean sample, or v (Salimans and Ho, 2022)."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from .scheduler import NoiseScheduler


class Objective(NamedTuple):
    target: Callable[[NoiseScheduler, Tensor, Tensor, Tensor], Tensor]  # from clean, t, noise
    to_clean: Callable[[NoiseScheduler, Tensor, Tensor, Tensor], Tensor]  # from noisy, t, output
    gain: Callable[[Tensor], Tensor | float]  # squared error of the output per that of x0, from the SNR


OBJECTIVES: dict[str, Objective] = {
    "noise": Objective(
        lambda _, clean, t, noise: noise, NoiseScheduler.predict_start_from_noise, lambda snr: snr
    ),
    "x0": Objective(lambda _, clean, t, noise: clean, lambda _, noisy, t, output: output, lambda snr: 1.0),
    "v": Objective(NoiseScheduler.calculate_v, NoiseScheduler.predict_start_from_v, lambda snr: snr + 1),
}
