"""The unCLIP diffusion prior: from a CLIP text embedding to an image embedding."""

from .network import DiffusionPriorNetwork
from .prior import DiffusionPrior

__version__ = "0.1.0"

__all__ = ["DiffusionPrior", "DiffusionPriorNetwork"]
