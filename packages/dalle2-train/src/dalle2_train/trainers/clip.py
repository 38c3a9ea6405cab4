"""CLIP's trainer."""

from typing import TYPE_CHECKING, Any

from accelerate import Accelerator

from diffusion_core.errors import InputError

from ..engine.engine import Engine
from .base import EMAModel, EmbeddingTrainer
from .options import read_options

if TYPE_CHECKING:
    from dalle2_clip_adapters import CLIP


class ClipTrainer(EmbeddingTrainer):
    """Takes the keywords of `DiffusionPriorTrainer`, and embeds with the EMA weights.

    Under `max_batch_size`, a pair's negatives come from its own chunk only.
    """

    def __init__(self, clip: "CLIP", accelerator: Accelerator | None = None, **options: Any) -> None:
        setup = read_options(options, {"lr": 3e-4, "eps": 1e-6}, accelerator, clip.device)
        super().__init__(clip, {"clip": Engine(clip, setup.config_of(0), setup.runtime)})

    @property
    def clip(self) -> "CLIP":
        return self.model

    @property
    def ema_clip(self) -> EMAModel:
        return EMAModel(self.engine.ema_module)

    def forward(self, *args: Any, max_batch_size: int | None = None, **kwargs: Any) -> float:
        if not kwargs.setdefault("return_loss", True):
            raise InputError("A trainer gives the loss. For similarities, call trainer.clip itself.")
        return super().forward(*args, max_batch_size=max_batch_size, **kwargs)

    def _clip(self) -> Any:
        return self.engine.ema_module
