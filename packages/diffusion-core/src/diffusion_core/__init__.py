"""Noise schedules, losses, samplers and guidance for unCLIP, and the protocols of its parts."""

from typing import TYPE_CHECKING

from .errors import Cancelled, CheckpointError, ConfigError, InputError
from .lazy import lazy_exports

if TYPE_CHECKING:
    from .backbone import Autoencoder, Backbone
    from .clip import Clip
    from .condition import Condition
    from .diffusion import Diffusion
    from .guidance import Guidance
    from .layers import sinusoidal_features
    from .samplers import Step
    from .sampling import Inpainting, Progress, sample
    from .scheduler import NoiseScheduler

__version__ = "0.2.0"

__all__ = [
    "Autoencoder",
    "Backbone",
    "Cancelled",
    "CheckpointError",
    "Clip",
    "Condition",
    "ConfigError",
    "Diffusion",
    "Guidance",
    "Inpainting",
    "InputError",
    "NoiseScheduler",
    "Progress",
    "Step",
    "sample",
    "sinusoidal_features",
]

__getattr__ = lazy_exports(
    __name__,
    {
        "Autoencoder": ".backbone",
        "Backbone": ".backbone",
        "Clip": ".clip",
        "Condition": ".condition",
        "Diffusion": ".diffusion",
        "Guidance": ".guidance",
        "Inpainting": ".sampling",
        "NoiseScheduler": ".scheduler",
        "Progress": ".sampling",
        "Step": ".samplers",
        "sample": ".sampling",
        "sinusoidal_features": ".layers",
    },
)
