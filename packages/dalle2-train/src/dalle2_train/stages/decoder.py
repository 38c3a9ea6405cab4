"""The decoder's stages: one for each Unet of the cascade."""

import copy
import math
import shutil
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import model_validator
from typing_extensions import Self

import dalle2_unet
from dalle2_unet.config import DecoderConfig
from dalle2_unet.config.decoder import AUTOENCODERS, per_unet
from diffusion_core.errors import ConfigError

from ..engine.config import NonNegative
from ..layout import (
    CHECKPOINTS,
    CLIP,
    DECODER,
    PRIOR,
    SAMPLES,
    VQGAN,
    holds,
    model_options,
    unet_number,
    unet_stage,
)
from ..pipeline.config import DALLE2Config
from ..sizes import ImageSize, compact, shown
from .autoencoder import AutoencoderStage
from .cascade import inherited_cascade, new_cascade
from .spec import Footprint, Recipe, RunOptions, Settings, Situation, StageSpec, Training

if TYPE_CHECKING:
    from torch import Tensor

    from dalle2_data import Batch
    from diffusion_core.clip import Clip

    from ..evaluation.networks import NetworkMetric
    from ..evaluation.validation import HeldOut
    from .session import Session

# A cascade waits in this folder of the run until each of its Unets has been trained once.
_UNFINISHED = Path(CHECKPOINTS, DECODER)


class CascadeStages(StageSpec):
    """The cascade. Absent without images."""

    name = DECODER
    needs = "The decoder needs images."
    built_on = (CLIP, VQGAN)
    fixes = ("decoder.model", *AutoencoderStage.fixes)

    train: tuple[Training, ...]  # type: ignore[assignment]
    """How to train each Unet."""
    model: DecoderConfig
    """The model; its sizes follow `--image-size`, and the widths of its inputs follow the CLIP."""
    perceptual_weight: NonNegative = 0
    """The weight of a loss in the features of the run's CLIP, which teaches the first Unet shapes sooner."""

    @model_validator(mode="after")
    def _one_per_unet(self) -> Self:
        if len(self.train) != (count := len(self.model.unets)):
            raise ValueError(f"train has {len(self.train)} entries, but there are {count} Unets")
        return self

    @classmethod
    def fit_preset(cls, preset: Settings, situation: Situation) -> None:
        own, origin = preset[DECODER], situation.origin
        if not situation.source.has_images or (origin and DECODER not in origin):
            preset[DECODER] = None
        elif origin:
            preset[DECODER] = inherited_cascade(own, situation)
            if isinstance(scales := preset.get("drawing", {}).get("cond_scale"), list):
                scales += [1.0] * (len(preset[DECODER]["train"]) - len(scales))
        else:
            preset[DECODER] = new_cascade(own, situation)
            if preset[DECODER]["model"].get("unconditional"):
                preset["drawing"] = {}

    def suited(self, config: RunOptions, option: Callable[[str], Any]) -> Self:
        keeps = option("decoder.perceptual_weight") or self._takes_perceptual_loss(config)
        return self if keeps else self.replace(perceptual_weight=0)

    def _takes_perceptual_loss(self, config: RunOptions) -> bool:
        vqgan, first = getattr(config, VQGAN), self.model.stages[0]
        in_latents = first.vae or (vqgan and 1 in vqgan.unets)
        return CLIP in config.stages and not (in_latents or getattr(self.model.unets[0], "side", None))

    @property
    def trainings(self) -> dict[str, Training]:
        return {unet_stage(number): training for number, training in enumerate(self.train, start=1)}

    @property
    def image_size(self) -> ImageSize:
        return compact(self.model.stages[-1].size)

    def option_of(self, stage: str) -> str:
        return f"{DECODER}.train.{_index(stage)}"

    @property
    def inputs(self) -> set[str]:
        reads_text = any(unet.cond_on_text_encodings for unet in self.model.unets)
        wanted = {"images": True, "image_embeds": not self.model.unconditional, "text": reads_text}
        return {name for name in wanted if wanted[name]}

    def stages_in(self, origin: DecoderConfig) -> list[str]:
        return [unet_stage(plan.number) for plan in origin.stages]

    def extends(self, origin: DecoderConfig) -> bool:
        can_adapt = origin.unconditional and hasattr(self.model.unets[0], "gains_conditioning")
        return len(self.train) > len(origin.unets) or (can_adapt and not self.model.unconditional)

    def check(self, config: RunOptions, classes: Sequence[type]) -> "dalle2_unet.Decoder":
        model = self.model
        scales = per_unet("drawing.cond_scale", config.drawing.cond_scale, len(model.unets))
        drops_text = model.unets[0].cond_on_text_encodings and model.text_cond_drop_prob
        if scales[0] != 1 and not (model.unconditional or model.image_cond_drop_prob or drops_text):
            raise ConfigError(
                "drawing.cond_scale should be 1, or decoder.model.image_cond_drop_prob above 0."
            )
        for plan, training, scale in zip(model.stages, self.train, scales, strict=True):
            is_student = bool(config.distill) and not training.frozen
            if bool(plan.distilled) != is_student or (is_student and scale != 1):
                raise ConfigError(
                    f"Only a new `dalle2-train distill` decides whether Unet {plan.number} is distilled, and "
                    "with which guidance. Leave out frozen, distilled and drawing.cond_scale."
                )
        if vqgan := getattr(config, VQGAN):
            model = model.replace(vae=vqgan.for_each_unet(vqgan.model, len(model.unets)))
        if self.perceptual_weight and not self._takes_perceptual_loss(config):
            raise ConfigError(
                "decoder.perceptual_weight needs a CLIP that this run trains, and a first Unet that works in "
                "pixels and has no side networks. Set it to 0."
            )
        return dalle2_unet.Decoder.from_config(model, classes=classes)

    def footprint(self, stage: str, model: Any) -> Footprint:
        own = model.stages[_index(stage)]
        pixels, downscale = math.prod(own.plan.size), own.plan.vae.downscale if own.plan.vae else 1
        return Footprint(own, pixels, ((own.plan.crop_size or 0) ** 2 or pixels) // downscale**2)

    def notes(self, session: "Session") -> Iterator[str]:
        specs = session.config.specs
        yield f"Images: {' to '.join(shown(stage.size) for stage in self.model.stages)}."
        if kept := [stage for stage, training in self.trainings.items() if training.frozen]:
            yield f"Kept as trained: {', '.join(kept)}."
        if self.model.unconditional:
            cause = "The" if session.train.has_captions else "There are no captions, so the"
            yield f"{cause} decoder is unconditional: it generates without prompts."
        elif not (CLIP in specs and (PRIOR in specs or holds(session.folder, PRIOR))):
            yield "Without a CLIP and a prior, this run generates from image embeddings, not from prompts."

    def recipe(self, stage: str, session: "Session") -> Recipe:
        from ..evaluation.networks import load_metrics
        from ..trainers import DecoderTrainer
        from .latents import stored_latents

        decoder, index = self._decoder(session), _index(stage)
        unet = decoder.config.unets[index]
        session.apply_lora(stage, decoder.stages[index])

        def inputs_of(batch: "Batch") -> dict[str, Any]:
            inputs = {"images": batch.images}
            if batch.latents is not None:
                inputs["latents"] = batch.latents.view(-1, *decoder.stages[index].sample_shape)
            if not decoder.config.auto_normalize_img and batch.images is not None:
                inputs["images"] = batch.images * 2 - 1
            if unet.cond_on_image_embeds:
                inputs["image_embed"] = session.image_embed(batch)
            if unet.cond_on_text_encodings:
                inputs["text_encodings"] = session.text(batch).text_encodings
            return inputs

        def save(folder: Path) -> None:
            if self.stages.keys() - {stage, *session.finished} and not holds(session.folder, DECODER):
                decoder.save_pretrained(session.folder / _UNFINISHED, refer="hub")
            else:
                decoder.save_pretrained(folder, refer="hub")
                shutil.rmtree(session.folder / _UNFINISHED, ignore_errors=True)

        metrics, _ = load_metrics(session.config.evaluation, session.runtime.device)
        samples, clip = session.folder / SAMPLES / stage, session.embedder.clip if session.embedder else None
        if self.perceptual_weight and index == 0:
            decoder.stages[0].diffusion.perceptual = self._perceptual_loss(clip)
        return Recipe(
            trainer=DecoderTrainer(decoder, setup=session.setup(stage, unet_number=index + 1)),
            reading=session.reading(self.model.stages[index].size) | {"channels": self.model.channels},
            inputs_of=inputs_of,
            validate=partial(validate_unet, decoder=decoder, samples=samples, metrics=metrics, clip=clip),
            save=save,
            training_reading=stored_latents(session, decoder.stages[index])
            | session.tokenizing(unet.cond_on_text_encodings),
        )

    def _perceptual_loss(self, clip: Any) -> Callable[["Tensor", "Tensor"], "Tensor"]:
        from dalle2_clip_adapters.trainable.perceptual import perceptual_distance

        distance, weight = perceptual_distance(clip), self.perceptual_weight
        return lambda estimate, clean: weight * distance((estimate + 1) / 2, (clean + 1) / 2)

    def _decoder(self, session: "Session") -> "dalle2_unet.Decoder":
        """The cascade, with the Unets that earlier stages or commands have trained."""
        run, parts, saved = session.folder, {}, session.saved(DECODER)
        config = self.model if self.model.unconditional else session.bound_to_clip(self.model)
        if vqgan := getattr(session.config, VQGAN):
            vae = AUTOENCODERS.find(vqgan.model.kind).from_pretrained(run / VQGAN)
            parts["vae"] = vqgan.for_each_unet(vae, len(config.unets))
        before = DecoderConfig.model_validate(model_options(saved.parent, DECODER)) if saved else None
        extends = bool(before and self.extends(before))
        decoder = session.build(dalle2_unet.Decoder, config, saved, extends, classes=session.classes, **parts)
        if config.standardize_embeds and not (before and before.standardize_embeds):
            decoder.fit_embed_statistics(*session.some_of(session.image_embed))
        return decoder


def _index(stage: str) -> int:
    return (unet_number(stage) or 1) - 1


def validate_unet(
    held_out: "HeldOut",
    stage: Any,
    decoder: "dalle2_unet.Decoder",
    samples: Path | None = None,
    metrics: Sequence["NetworkMetric"] = (),
    clip: "Clip | None" = None,
) -> dict[str, float]:
    """The loss of one of `decoder`'s stages, and a preview in the folder `samples`.

    If the config turns on any image metrics, `metrics` are added, and so is `clip`'s CLIP score.
    """
    from dalle2_unet.images import resize

    from ..evaluation.batches import generators
    from ..evaluation.validation import QUICK_STEPS
    from ..pipeline.sampling import reconstruct

    def generate(stage: Any, batch: "Batch", inputs: dict[str, Any]) -> tuple[Any, Any]:
        # Only this stage runs. It takes every place, because the others may lie on another device.
        alone = copy.deepcopy(decoder, {id(each): stage for each in decoder.stages})
        real = inputs.pop("images")
        inputs.pop("lesson", None)
        real = real if decoder.config.auto_normalize_img else (real + 1) / 2
        steps, seeds = min(QUICK_STEPS, decoder.config.timesteps), generators(batch, "validation")
        quick: dict[str, Any] = {"sampler": "ddim", "timesteps": steps, "generator": seeds}
        quick |= {"timesteps": None} if decoder.config.distilled else {}
        generated = reconstruct(alone, DALLE2Config(), real, inputs, stage.plan.number, **quick)
        return generated, resize(real, stage.plan.size)

    scores = held_out.previewed(stage, generate, samples)
    if held_out.config.downloaded_metrics:
        has_originals = stage.plan.number > 1 or not decoder.config.unconditional
        usable = [metric for metric in metrics if has_originals or not metric.paired]
        scores |= held_out.image_scores(stage, generate, usable, clip)
    return scores


SPEC = CascadeStages
