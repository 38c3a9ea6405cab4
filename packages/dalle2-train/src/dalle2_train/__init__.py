"""One command from captioned images to a trained unCLIP."""

from typing import TYPE_CHECKING

from diffusion_core.lazy import lazy_exports

if TYPE_CHECKING:
    from .legacy.configs.training import TrainDecoderConfig as TrainDecoderConfig
    from .legacy.configs.training import TrainDiffusionPriorConfig as TrainDiffusionPriorConfig
    from .legacy.importing.checkpoint import import_checkpoint as import_checkpoint
    from .pipeline.dalle2 import DALLE2 as DALLE2
    from .pipeline.export import export as export
    from .trainers import ClipTrainer as ClipTrainer
    from .trainers import DecoderTrainer as DecoderTrainer
    from .trainers import DiffusionPriorTrainer as DiffusionPriorTrainer
    from .trainers import VQGanVAETrainer as VQGanVAETrainer
    from .workflow.evaluating import evaluate as evaluate
    from .workflow.run import train as train

__version__ = "0.2.0"

__getattr__ = lazy_exports(__name__)
