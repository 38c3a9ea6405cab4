"""The autoencoder stage: a VQGAN or a pretrained model, in whose latents some of the Unets then work."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import Field, PositiveInt, model_validator
from typing_extensions import Self

import dalle2_unet
from dalle2_unet.config.decoder import AnyAutoencoder
from dalle2_unet.vqgan.config import VQGanVAEConfig
from diffusion_core.errors import ConfigError

from ..layout import DECODER, SAMPLES, VQGAN
from ..sizes import sides
from .spec import Footprint, Recipe, RunOptions, Settings, Situation, StageSpec, Training

if TYPE_CHECKING:
    from ..evaluation.validation import HeldOut
    from .session import Session


class AutoencoderStage(StageSpec):
    """The autoencoder of latent diffusion. Absent unless asked for."""

    name = VQGAN
    needs = "An autoencoder needs images."
    fixes = ("vqgan.unets", "vqgan.pretrained", "vqgan.model", "--image-size")

    unets: tuple[PositiveInt, ...] = Field((1,), min_length=1)
    """The Unets, counted from 1, that work in its latents."""
    pretrained: str | None = None
    """A Hub id or folder to load the autoencoder from, which skips its training."""
    model: AnyAutoencoder
    """The model; that of `pretrained`, if it is given."""

    @model_validator(mode="after")
    def _trains_only_ours(self) -> Self:
        if not (self.pretrained or isinstance(self.model, VQGanVAEConfig)):
            raise ValueError("only a VQGAN can be trained. Give another autoencoder with --vae")
        return self

    @property
    def trainings(self) -> dict[str, Training]:
        return {} if self.pretrained else super().trainings

    @classmethod
    def fit_preset(cls, preset: Settings, situation: Situation) -> None:
        """It trains at the image size of the first Unet that uses it."""
        if not (preset[DECODER] and situation.asks_for(VQGAN)):
            preset[VQGAN] = None
            return
        if situation.origin:
            raise ConfigError("A decoder that is fine-tuned cannot be given new latents. Leave out --from.")
        if situation.vae:
            if situation.option("vqgan.model") or situation.option("vqgan.train"):
                raise ConfigError("The autoencoder of --vae is used as it is. Leave out the options for it.")
            preset[VQGAN] = {"model": situation.vae.model_dump(mode="json")}
            return
        sizes, numbers = preset[DECODER]["model"]["image_sizes"], situation.option("vqgan.unets")
        if isinstance(numbers, list):
            sizes = [size for number, size in enumerate(sizes, start=1) if number in numbers] or sizes
        preset[VQGAN]["model"]["image_size"] = min(sides(sizes[0]))

    def for_each_unet(self, vae: Any, count: int) -> list[Any]:
        """The decoder's `vae` option."""
        return [vae if number in self.unets else None for number in range(1, count + 1)]

    def check(self, config: RunOptions, classes: Sequence[type]) -> Any:
        count = len(config.specs[DECODER].trainings) if DECODER in config.specs else 0
        if max(self.unets) > count:
            raise ConfigError(f"vqgan.unets is {list(self.unets)}, but the decoder has {count} Unets.")
        return None if self.pretrained else dalle2_unet.VQGanVAE.from_config(self.model)

    def footprint(self, stage: str, model: Any) -> Footprint:
        return Footprint(model, model.image_size**2, model.image_size**2)

    def recipe(self, stage: str, session: "Session") -> Recipe:
        from ..trainers import VQGanVAETrainer

        vae = session.build(dalle2_unet.VQGanVAE, self.model)
        return Recipe(
            trainer=VQGanVAETrainer(vae, setup=session.setup(stage)),
            reading={"image_size": vae.image_size, "channels": vae.channels},
            inputs_of=lambda batch: {"images": batch.images},
            validate=partial(validate_vqgan, samples=session.folder / SAMPLES / stage),
            save=vae.save_pretrained,
        )


def validate_vqgan(held_out: "HeldOut", loss: Any, samples: Path | None = None) -> dict[str, float]:
    """The autoencoder's loss without its adversarial term, and reconstructions in the folder `samples`."""

    def reconstruct(loss: Any, _: object, inputs: dict[str, Any]) -> tuple[Any, Any]:
        return loss.with_reconstructions(**inputs)[1].float(), inputs["images"]

    return held_out.previewed(loss, reconstruct, samples)


SPEC = AutoencoderStage
