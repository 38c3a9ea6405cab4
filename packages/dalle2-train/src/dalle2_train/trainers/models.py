"""The public trainers, one for each of our models. Each builds its model's engines."""

import copy
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from diffusion_core.errors import ConfigError, InputError
from diffusion_core.files import PathLike

from ..engine.engine import Engine
from ..layout import unet_stage
from .base import EMAModel, EmbeddingTrainer, Trainer
from .options import read_options

if TYPE_CHECKING:
    from dalle2_clip_adapters import CLIP
    from dalle2_prior import DiffusionPrior
    from dalle2_unet import Decoder, VQGanVAE

# The penalty takes a second backward pass, and need not come at each step (Karras et al., 2020).
PENALTY_EVERY = 4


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


class DiscriminatorEngine(Engine):
    def backward(self, *args: Any, **kwargs: Any) -> Tensor:
        return super().backward(*args, add_gradient_penalty=self.step % PENALTY_EVERY == 0, **kwargs)


class VQGanVAETrainer(Trainer):
    """Takes the keywords of `DiffusionPriorTrainer`; a pair of values is for autoencoder and discriminator.

    A call adds both networks' gradients and returns the autoencoder's loss; `discr_loss` holds the other.
    `return_loss=True` or `return_discr_loss=True` picks one, and `update` steps those that were called.
    """

    def __init__(self, vae: "VQGanVAE", accelerator: Accelerator | None = None, **options: Any) -> None:
        if options.keys() & {"folder", "num_train_steps"}:
            raise ConfigError(
                "This trainer has no loop of its own: call it on batches, then update(). "
                "To train on a folder, run: dalle2-train vqgan DATA --out DIR"
            )
        defaults = {"lr": 3e-4, "wd": 0.0, "ema_beta": 0.995, "ema_update_after_step": 500}
        setup = read_options(
            options, defaults, accelerator, vae.device, 1 if vae.discriminator is None else 2
        )
        vae.to(setup.runtime.device)
        engines = {"vqgan": Engine(vae.autoencoder_loss(), setup.config_of(0), setup.runtime)}
        if vae.discriminator is not None:
            config = setup.config_of(1).replace(use_ema=False)  # Nothing is generated with a discriminator.
            engines["discriminator"] = DiscriminatorEngine(vae.discriminator_loss(), config, setup.runtime)
        super().__init__(vae, engines)
        self.discr_loss: float | None = None

    @property
    def vae(self) -> "VQGanVAE":
        return self.model

    @property
    def ema_vae(self) -> EMAModel:
        """The VAE with the EMA weights of its autoencoder, and the discriminator that is being trained."""
        shared = {
            id(self.model.autoencoder): self.engine.ema_module.autoencoder,
            id(self.model.discriminator): self.model.discriminator,
        }
        return EMAModel(copy.deepcopy(self.model, shared))

    def forward(  # type: ignore[override]
        self,
        img: Tensor,
        return_loss: bool = False,
        return_discr_loss: bool = False,
        *,
        max_batch_size: int | None = None,
    ) -> float:
        discriminator = self.engines.get("discriminator")
        if discriminator is None and return_discr_loss:
            raise InputError("This VAE has no discriminator. Build it with use_vgg_and_gan=True.")
        if discriminator and (return_discr_loss or not return_loss):
            self.discr_loss = self._loss(discriminator, img, max_batch_size=max_batch_size)
            if return_discr_loss and not return_loss:
                return self.discr_loss
        return self._loss(self.engine, img, max_batch_size=max_batch_size)

    def update(self) -> None:
        for engine in self.engines.values():
            if engine.accumulating:
                engine.update()
