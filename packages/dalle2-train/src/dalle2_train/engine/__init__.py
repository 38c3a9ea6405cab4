"""The one training engine, and the loop that drives it. Configs and errors import no torch."""

from typing import TYPE_CHECKING

from diffusion_core.lazy import lazy_exports

from ..checkpoints.config import CheckpointConfig
from .config import Budget, EngineConfig, Precision
from .errors import Diverged, Interrupted

if TYPE_CHECKING:
    from .engine import Engine
    from .hardware import make_accelerator
    from .loop import FitResult, fit
else:
    __getattr__ = lazy_exports(
        __name__, {"Engine": ".engine", "make_accelerator": ".hardware", "FitResult": ".loop", "fit": ".loop"}
    )

__all__ = [
    "Budget",
    "CheckpointConfig",
    "Diverged",
    "Engine",
    "EngineConfig",
    "FitResult",
    "Interrupted",
    "Precision",
    "fit",
    "make_accelerator",
]
