"""The unCLIP diffusion prior: from a CLIP text embedding to an image embedding."""

from typing import TYPE_CHECKING

from diffusion_core.lazy import lazy_exports

if TYPE_CHECKING:
    from .config import PriorBackboneConfig
    from .network import DiffusionPriorNetwork
    from .prior import DiffusionPrior

__version__ = "0.2.0"

__all__ = ["DiffusionPrior", "DiffusionPriorNetwork", "PriorBackboneConfig"]

__getattr__ = lazy_exports(
    __name__,
    {"DiffusionPrior": ".prior", "DiffusionPriorNetwork": ".network", "PriorBackboneConfig": ".config"},
)
