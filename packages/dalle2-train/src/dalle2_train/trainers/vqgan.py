"""The VQGAN's trainer: one engine for the autoencoder, and one for its discriminator."""

import copy
from typing import TYPE_CHECKING, Any

from accelerate import Accelerator
from torch import Tensor

from diffusion_core.errors import ConfigError, InputError

from ..engine.discriminator import DiscriminatorEngine
from ..engine.engine import Engine
from .base import Averaged, Trainer
from .options import read_options

if TYPE_CHECKING:
    from dalle2_unet import VQGanVAE


class VQGanVAETrainer(Trainer):
    """Takes the keywords of `DiffusionPriorTrainer`; a pair of values is for autoencoder and discriminator.

    A call adds both players' gradients and returns the autoencoder's loss; `discr_loss` holds the other.
    `return_loss=True` or `return_discr_loss=True` picks one player, and `update` moves those called.
    """

    def __init__(self, vae: "VQGanVAE", accelerator: Accelerator | None = None, **options: Any) -> None:
        if options.keys() & {"folder", "num_train_steps"}:
            raise ConfigError(
                "This trainer has no loop of its own: call it on batches, then update(). "
                "To train on a folder, run: dalle2-train vqgan DATA --out DIR"
            )
        options = {"lr": 3e-4, "wd": 0.0, "ema_beta": 0.995, "ema_update_after_step": 500, **options}
        players = 1 if vae.discriminator is None else 2
        accelerator, precision, configs = read_options(options, accelerator, vae.device, players)
        engines = {"vqgan": Engine(vae.autoencoder_loss(), configs[0], accelerator, precision=precision)}
        if vae.discriminator is not None:
            engines["discriminator"] = DiscriminatorEngine(
                vae.discriminator_loss(), configs[1], accelerator, precision=precision
            )
        super().__init__(vae, engines)
        self.discr_loss: float | None = None

    @property
    def vae(self) -> "VQGanVAE":
        return self.model

    @property
    def ema_vae(self) -> Averaged:
        """The VAE with its averaged autoencoder, and the discriminator that is being trained."""
        shared = {
            id(self.model.autoencoder): self.engine.averaged.autoencoder,
            id(self.model.discriminator): self.model.discriminator,
        }
        return Averaged(copy.deepcopy(self.model, shared))

    def forward(
        self,
        img: Tensor,
        return_loss: bool = False,
        return_discr_loss: bool = False,
        *,
        max_batch_size: int | None = None,
    ) -> float:
        critic = self.engines.get("discriminator")
        if critic is None and return_discr_loss:
            raise InputError("This VAE has no discriminator. Build it with use_vgg_and_gan=True.")
        if critic and (return_discr_loss or not return_loss):
            self.discr_loss = self._loss(critic, img, max_batch_size=max_batch_size)
            if return_discr_loss and not return_loss:
                return self.discr_loss
        return self._loss(self.engine, img, max_batch_size=max_batch_size)

    def update(self) -> None:
        for engine in self.engines.values():
            if engine.accumulating:
                engine.update()
