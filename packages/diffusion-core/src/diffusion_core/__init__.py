"""Noise schedules, losses, samplers and guidance for unCLIP, and the protocols of its parts."""

from typing import TYPE_CHECKING

from .lazy import lazy_exports

if TYPE_CHECKING:
    from .backbone import Autoencoder as Autoencoder
    from .backbone import Backbone as Backbone
    from .backbone import Condition as Condition
    from .clip import Clip as Clip
    from .diffusion import Diffusion as Diffusion
    from .errors import Cancelled as Cancelled
    from .errors import CheckpointError as CheckpointError
    from .errors import ConfigError as ConfigError
    from .errors import InputError as InputError
    from .guidance import Guidance as Guidance
    from .layers import sinusoidal_features as sinusoidal_features
    from .lora import add_lora as add_lora
    from .lora import merge_lora as merge_lora
    from .sampling import Inpainting as Inpainting
    from .sampling import Progress as Progress
    from .sampling import Step as Step
    from .sampling import sample as sample
    from .scheduler import NoiseScheduler as NoiseScheduler

__version__ = "0.2.0"
__getattr__ = lazy_exports(__name__)
