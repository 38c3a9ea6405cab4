"""The engine of a VQGAN's discriminator, for the trainer and the command alike."""

from typing import Any

from torch import Tensor, nn

from .config import EngineConfig
from .engine import Engine

# The penalty takes a second backward pass, and need not come at each step (Karras et al., 2020).
PENALTY_EVERY = 4


class DiscriminatorEngine(Engine):
    """Trains a `VQGanVAE.discriminator_loss()`. Nothing is drawn with it, so it keeps no average."""

    def __init__(self, module: nn.Module, config: EngineConfig, *args: Any, **kwargs: Any) -> None:
        super().__init__(module, config.replace(use_ema=False), *args, **kwargs)

    def backward(self, *args: Any, **kwargs: Any) -> Tensor:
        return super().backward(*args, add_gradient_penalty=self.step % PENALTY_EVERY == 0, **kwargs)
