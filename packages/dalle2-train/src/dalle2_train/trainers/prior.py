"""The prior's trainer."""

from typing import TYPE_CHECKING, Any

import torch
from accelerate import Accelerator
from torch import Tensor

from diffusion_core.files import PathLike

from ..engine.engine import Engine
from .base import EMAModel, EmbeddingTrainer
from .options import read_options

if TYPE_CHECKING:
    from dalle2_prior import DiffusionPrior


class DiffusionPriorTrainer(EmbeddingTrainer):
    """Takes `options.KEYWORDS` and `accelerator_*`, which docs/training.md explains."""

    def __init__(
        self, diffusion_prior: "DiffusionPrior", accelerator: Accelerator | None = None, **options: Any
    ) -> None:
        setup = read_options(options, {"lr": 3e-4, "eps": 1e-6}, accelerator, diffusion_prior.device)
        engine = Engine(diffusion_prior, setup.config_of(0), setup.runtime)
        super().__init__(diffusion_prior, {"prior": engine})

    @property
    def diffusion_prior(self) -> "DiffusionPrior":
        return self.model

    @property
    def ema_diffusion_prior(self) -> EMAModel:
        return EMAModel(self._sampled(use_non_ema=False))

    @property
    def step(self) -> Tensor:
        """The number of updates so far."""
        return torch.tensor(self.engine.step)

    def sample(self, *args: Any, use_non_ema: bool = False, **kwargs: Any) -> Tensor:
        return self._call(self._sampled(use_non_ema).sample, *args, **kwargs)

    def p_sample_loop(self, *args: Any, use_non_ema: bool = False, **kwargs: Any) -> Tensor:
        return self._call(self._sampled(use_non_ema).p_sample_loop, *args, **kwargs)

    def load(
        self, path: PathLike, only_model: bool = False, strict: bool = True, *, overwrite_lr: bool = True
    ) -> dict[str, Any]:
        """As `Trainer.load`. With `overwrite_lr=False`, the file's learning rate replaces this trainer's."""
        record = self._load(path, only_model, strict)
        if not (overwrite_lr or only_model):
            self.engine.config = self.engine.config.replace(lr=record["engines"]["prior"]["lr"])
        return record["extra"]

    def _sampled(self, use_non_ema: bool) -> Any:
        prior: Any = self.model if use_non_ema else self.engine.ema_module
        if prior.clip is not self.model.clip:
            prior.attach_clip(self.model.clip)
        return prior
