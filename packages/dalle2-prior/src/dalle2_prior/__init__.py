"""The unCLIP diffusion prior: from a CLIP text embedding to an image embedding."""

from typing import TYPE_CHECKING

from diffusion_core.lazy import lazy_exports

if TYPE_CHECKING:
    from .config import PriorBackboneConfig as PriorBackboneConfig
    from .network import DiffusionPriorNetwork as DiffusionPriorNetwork
    from .prior import DiffusionPrior as DiffusionPrior

__version__ = "0.2.0"
__getattr__ = lazy_exports(__name__)
