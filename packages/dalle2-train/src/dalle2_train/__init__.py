"""One command from captioned images to a trained unCLIP."""

from typing import TYPE_CHECKING

from diffusion_core.lazy import lazy_exports

if TYPE_CHECKING:
    from .legacy.configs.training import TrainDecoderConfig, TrainDiffusionPriorConfig
    from .legacy.importing.checkpoint import import_checkpoint
    from .pipeline.dalle2 import DALLE2
    from .pipeline.export.folder import export
    from .trainers import ClipTrainer, DecoderTrainer, DiffusionPriorTrainer, VQGanVAETrainer
    from .workflow.api import train
    from .workflow.evaluating import evaluate

__version__ = "0.2.0"

__all__ = [
    "DALLE2",
    "ClipTrainer",
    "DecoderTrainer",
    "DiffusionPriorTrainer",
    "TrainDecoderConfig",
    "TrainDiffusionPriorConfig",
    "VQGanVAETrainer",
    "evaluate",
    "export",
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
        "evaluate": ".workflow.evaluating",
        "export": ".pipeline.export.folder",
        "train": ".workflow.api",
    },
)
