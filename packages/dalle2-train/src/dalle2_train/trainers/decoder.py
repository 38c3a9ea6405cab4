"""The decoder's trainer: one engine per Unet."""

import copy
from functools import partial
from typing import TYPE_CHECKING, Any

from accelerate import Accelerator
from torch import Tensor, nn

from diffusion_core.errors import InputError
from diffusion_core.files import PathLike

from ..engine.engine import Engine
from ..layout import unet_stage
from .base import EMAModel, EmbeddingTrainer
from .options import read_options

if TYPE_CHECKING:
    from dalle2_unet import Decoder


class DecoderTrainer(EmbeddingTrainer):
    """Takes the keywords of `DiffusionPriorTrainer`, and the engine's also as one value per Unet."""

    def __init__(self, decoder: "Decoder", accelerator: Accelerator | None = None, **options: Any) -> None:
        defaults = {"lr": 1e-4, "max_grad_norm": 0.5}
        setup = read_options(options, defaults, accelerator, decoder.device, len(decoder.stages))
        engines = {}
        for number, stage in enumerate(decoder.stages, start=1):
            if setup.unet_number in (None, number):
                # The workflow brings its own embeddings, so its loss need not pass through the decoder.
                loss_fn = stage if setup.unet_number else partial(decoder, unet_number=number)
                config = setup.config_of(number - 1)
                engines[unet_stage(number)] = Engine(stage, config, setup.runtime, loss_fn=loss_fn)
        if setup.unet_number is None:
            decoder.to(setup.runtime.device)
        super().__init__(decoder, engines)

    @property
    def decoder(self) -> "Decoder":
        return self.model

    @property
    def ema_decoder(self) -> "Decoder":
        """A decoder with the EMA weights. Nothing is swapped, so nothing has to be swapped back."""
        ema_stages = {id(engine.module): engine.ema_module for engine in self.engines.values()}
        return copy.deepcopy(self.model, ema_stages)

    @property
    def ema_unets(self) -> nn.ModuleList:
        return nn.ModuleList(map(EMAModel, self.ema_decoder.unets))

    def forward(
        self, *args: Any, unet_number: int | None = None, max_batch_size: int | None = None, **kwargs: Any
    ) -> float:
        engine = self.engines[self._part(unet_number)]
        return self._loss(engine, *args, max_batch_size=max_batch_size, **kwargs)

    def update(self, unet_number: int | None = None) -> None:
        self.engines[self._part(unet_number)].update()

    def num_steps_taken(self, unet_number: int | None = None) -> int:
        return self.engines[self._part(unet_number)].step

    def sample(self, *args: Any, use_non_ema: bool = False, **kwargs: Any) -> Tensor:
        return self._call((self.model if use_non_ema else self.ema_decoder).sample, *args, **kwargs)

    def load(
        self, path: PathLike, only_model: bool = False, strict: bool = True, *, unet_number: int | None = None
    ) -> dict[str, Any]:
        """As `Trainer.load`. `unet_number` takes that Unet alone, to assemble what separate jobs trained."""
        part = None if unet_number is None else self._part(unet_number)
        return self._load(path, only_model, strict, part)["extra"]

    def _part(self, unet_number: int | None) -> str:
        count = len(self.engines)
        if unet_number is None and count == 1:
            return next(iter(self.engines))
        if unet_number is None or unet_stage(unet_number) not in self.engines:
            raise InputError(f"unet_number is {unet_number}, but should be from 1 to {count}.")
        return unet_stage(unet_number)
