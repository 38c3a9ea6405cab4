"""Noise schedules, losses, samplers and guidance for unCLIP."""

from typing import TYPE_CHECKING

from .errors import CheckpointError, ConfigError, InputError
from .lazy import lazy_exports

if TYPE_CHECKING:
    from .clip import Clip
    from .diffusion import Diffusion
    from .guidance import Guidance
    from .sampling import Inpainting, sample
    from .scheduler import NoiseScheduler

__version__ = "0.2.0"

__all__ = [
    "CheckpointError",
    "Clip",
    "ConfigError",
    "Diffusion",
    "Guidance",
    "Inpainting",
    "InputError",
    "NoiseScheduler",
    "sample",
]

__getattr__ = lazy_exports(
    __name__,
    {
        "Clip": ".clip",
        "Diffusion": ".diffusion",
        "Guidance": ".guidance",
        "Inpainting": ".sampling",
        "NoiseScheduler": ".scheduler",
        "sample": ".sampling",
    },
)
