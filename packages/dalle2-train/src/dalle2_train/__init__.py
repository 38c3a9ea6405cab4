"""One command from captioned images to a trained unCLIP."""

from typing import TYPE_CHECKING

from diffusion_core.lazy import lazy_exports

if TYPE_CHECKING:
    from .legacy.configs.training import TrainDecoderConfig, TrainDiffusionPriorConfig
    from .legacy.importing.checkpoint import import_checkpoint
    from .pipeline.dalle2 import DALLE2
    from .trainers import ClipTrainer, DecoderTrainer, DiffusionPriorTrainer, VQGanVAETrainer
    from .workflow.api import train

__version__ = "0.2.0"

__all__ = [
    "DALLE2",
    "ClipTrainer",
    "DecoderTrainer",
    "DiffusionPriorTrainer",
    "TrainDecoderConfig",
    "TrainDiffusionPriorConfig",
    "VQGanVAETrainer",
    "import_checkpoint",
    "train",
]

__getattr__ = lazy_exports(
    __name__,
    {
        "DALLE2": ".pipeline.dalle2",
        "ClipTrainer": ".trainers",
        "DecoderTrainer": ".trainers",
        "DiffusionPriorTrainer": ".trainers",
        "VQGanVAETrainer": ".trainers",
        "TrainDecoderConfig": ".legacy.configs.training",
        "TrainDiffusionPriorConfig": ".legacy.configs.training",
        "import_checkpoint": ".legacy.importing.checkpoint",
        "train": ".workflow.api",
    },
)
