"""The VQGAN's trainer: one engine for the autoencoder, and one for its discriminator."""

import copy
from typing import TYPE_CHECKING, Any

from accelerate import Accelerator
from torch import Tensor

from diffusion_core.errors import ConfigError, InputError

from ..engine.engine import Engine
from .base import EMAModel, Trainer
from .options import read_options

if TYPE_CHECKING:
    from dalle2_unet import VQGanVAE


# The penalty takes a second backward pass, and need not come at each step (Karras et al., 2020).
PENALTY_EVERY = 4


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
