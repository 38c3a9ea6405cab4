"""The autoencoder stage: a VQGAN, in whose latents some of the decoder's Unets then work."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import Field, PositiveInt

from dalle2_unet.vqgan.config import VQGanVAEConfig
from diffusion_core.errors import ConfigError

from ..layout import DECODER, SAMPLES, VQGAN
from .cascade import short_side
from .spec import Recipe, RunOptions, Settings, Situation, StageSpec

if TYPE_CHECKING:
    from ..evaluation.validation import HeldOut
    from .session import Session


class AutoencoderStage(StageSpec):
    """The autoencoder of latent diffusion. Absent unless asked for."""

    name = VQGAN
    needs = "A VQGAN needs images."
    fixes = ("vqgan.unets", "vqgan.model", "--image-size")

    unets: tuple[PositiveInt, ...] = Field((1,), min_length=1)
    """The Unets, counted from 1, that work in its latents."""
    model: VQGanVAEConfig
    """The model."""

    @classmethod
    def fit_preset(cls, preset: Settings, situation: Situation) -> None:
        """It trains at the image size of the first Unet that uses it."""
        if not (preset[DECODER] and situation.asks_for(VQGAN)):
            preset[VQGAN] = None
            return
        if situation.origin:
            raise ConfigError("A decoder that is fine-tuned cannot be given a new VQGAN. Leave out --from.")
        sizes, numbers = preset[DECODER]["model"]["image_sizes"], situation.option("vqgan.unets")
        if isinstance(numbers, list):
            sizes = [size for number, size in enumerate(sizes, start=1) if number in numbers] or sizes
        preset[VQGAN]["model"]["image_size"] = short_side(sizes[0])

    def for_each_unet(self, vae: Any, count: int) -> list[Any]:
        """The decoder's `vae` option."""
        return [vae if number in self.unets else None for number in range(1, count + 1)]

    def check(self, config: RunOptions, classes: Sequence[type]) -> None:
        count = len(config.specs[DECODER].trainings) if DECODER in config.specs else 0
        if max(self.unets) > count:
            raise ConfigError(f"vqgan.unets is {list(self.unets)}, but the decoder has {count} Unets.")

    def recipe(self, stage: str, session: "Session") -> Recipe:
        from dalle2_unet import VQGanVAE

        from ..trainers import VQGanVAETrainer

        vae = session.build(VQGanVAE, self.model)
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
