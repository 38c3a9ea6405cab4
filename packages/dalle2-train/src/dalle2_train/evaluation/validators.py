"""Quick scores during training, for `fit(validate=...)`."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from dalle2_data import Batch
from dalle2_unet import Decoder
from dalle2_unet.images import resize
from diffusion_core.clip import Clip
from diffusion_core.files import PathLike

from ..engine.engine import Engine
from ..engine.validation import Validate
from ..pipeline.config import DALLE2Config
from ..pipeline.decoding import reconstruct
from .availability import load_metrics
from .batches import generators
from .config import EvaluationConfig
from .record import Scores
from .validation import QUICK_STEPS, Batches, HeldOut, InputsOf


def clip_validator(
    engine: Engine, batches: Batches, inputs_of: InputsOf, config: EvaluationConfig
) -> Validate:
    """The loss, the retrieval recall and the match rate."""
    held_out = HeldOut(engine, batches, inputs_of, config)

    def embed(clip: Any, batch: Batch, inputs: dict[str, Any]) -> dict[str, Tensor]:
        image, text = clip.embed_image(inputs["images"]), clip.embed_text(inputs["text"])
        return {"image_embed": image.image_embed, "text_embed": text.text_embed}

    def validate(clip: nn.Module) -> Scores:
        loss, pairs, _ = held_out.embedded(clip, embed)
        return (loss | pairs.retrieval() | pairs.match(pairs.image_embed)) if pairs else {}

    return validate


def prior_validator(
    engine: Engine, batches: Batches, inputs_of: InputsOf, config: EvaluationConfig
) -> Validate:
    """The loss, and the cosines of embeddings that are sampled in a few steps."""
    held_out = HeldOut(engine, batches, inputs_of, config)

    def sample(prior: Any, batch: Batch, inputs: dict[str, Any]) -> dict[str, Tensor]:
        sampled = prior.sample(
            text_embed=inputs["text_embed"],
            text_encodings=inputs.get("text_encodings"),
            num_samples_per_batch=1,
            timesteps=min(QUICK_STEPS, prior.config.timesteps),
            generator=generators(batch, "validation"),
        )
        return {"image_embed": inputs["image_embed"], "text_embed": inputs["text_embed"], "sampled": sampled}

    def validate(prior: nn.Module) -> Scores:
        loss, pairs, columns = held_out.embedded(prior, sample)
        return (loss | pairs.similarities(columns["sampled"])) if pairs else {}

    return validate


def unet_validator(
    engine: Engine,
    batches: Batches,
    inputs_of: InputsOf,
    config: EvaluationConfig,
    decoder: Decoder,
    samples: PathLike | None = None,
    clip: Clip | None = None,
) -> Validate:
    """The loss of one of `decoder`'s stages, and a preview in the folder `samples`.

    If `config` turns on any image metrics, they are added, and so is `clip`'s CLIP score.
    """
    held_out = HeldOut(engine, batches, inputs_of, config)
    metrics, _ = load_metrics(config, engine.device)

    def generate(stage: Any, batch: Batch, inputs: dict[str, Any]) -> tuple[Tensor, Tensor]:
        # Only this stage runs. It takes every place, because the others may lie on another device.
        alone = copy.deepcopy(decoder, {id(each): stage for each in decoder.stages})
        real = inputs.pop("images")
        real = real if decoder.config.auto_normalize_img else (real + 1) / 2
        steps, seeds = min(QUICK_STEPS, decoder.config.timesteps), generators(batch, "validation")
        generated = reconstruct(
            alone,
            DALLE2Config(),
            real,
            inputs,
            stage.plan.number,
            sampler="ddim",
            timesteps=steps,
            generator=seeds,
        )
        return generated, resize(real, stage.plan.size)

    def validate(stage: Any) -> Scores:
        scores = held_out.previewed(stage, generate, samples)
        if config.downloaded_metrics:
            has_originals = stage.plan.number > 1 or not decoder.config.unconditional
            usable = [metric for metric in metrics if has_originals or not metric.paired]
            scores |= held_out.image_scores(stage, generate, usable, clip)
        return scores

    return validate


def vqgan_validator(
    engine: Engine,
    batches: Batches,
    inputs_of: InputsOf,
    config: EvaluationConfig,
    samples: PathLike | None = None,
) -> Validate:
    """The autoencoder's loss without its adversarial term, and reconstructions in the folder `samples`."""
    held_out = HeldOut(engine, batches, inputs_of, config)

    def autoencode(loss: Any, _: Batch, inputs: dict[str, Any]) -> tuple[Tensor, Tensor]:
        return loss.with_reconstructions(**inputs)[1].float(), inputs["images"]

    return lambda loss: held_out.previewed(loss, autoencode, samples)


def stage_validator(engine: Any, *arguments: Any, **options: Any) -> Validate:
    with torch.random.fork_rng(devices=[]):
        decoder = Decoder.from_config(engine.module.config)
    return unet_validator(engine, *arguments, decoder=decoder, **options)  # type: ignore[misc]
