"""Faults that would otherwise show only after earlier stages have trained."""

from typing import Any

import torch

from dalle2_data import Source
from dalle2_prior import DiffusionPrior
from dalle2_unet import Decoder
from dalle2_unet.config.decoder import per_unet
from diffusion_core.errors import ConfigError, InputError
from diffusion_core.pretrained import Pretrained

from ..config import RunConfig
from .defaults import LACKS
from .request import Models
from .settings import differences

KINDS: dict[str, type[Pretrained]] = {"prior": DiffusionPrior, "decoder": Decoder}


def check_run(config: RunConfig, source: Source, inherited: Models) -> None:
    _check_inputs(config, source)
    _check_models(config, inherited)
    _check_sampling(config)


def _check_inputs(config: RunConfig, source: Source) -> None:
    """Whether the data has what each stage reads."""
    mode, decoder = config.data.embeddings, config.decoder and config.decoder.model
    embeds = config.prior or (decoder and not decoder.unconditional)
    reads_text = config.prior or (decoder and any(unet.cond_on_text_encodings for unet in decoder.unets))
    has_text = (config.clip and source.has_captions) or (source.has_text_embed and mode != "once")
    own_clip = "clip" in config.stages
    faults = {
        LACKS["clip"]: own_clip and not (source.has_images and source.has_captions),
        LACKS["decoder"]: decoder and not source.has_images,
        "data.embeddings is stored, which takes data with image embeddings, and no new CLIP.": (
            mode == "stored" and (own_clip or not source.has_image_embed)
        ),
        "Nothing makes the image embeddings. Give pictures and --clip NAME, or stored embeddings.": (
            embeds and mode != "stored" and not (config.clip and source.has_images)
        ),
        "The models read text. Give captions and --clip NAME, or stored text embeddings.": (
            reads_text and not has_text
        ),
    }
    for message in filter(faults.get, faults):
        raise InputError(f"Cannot train on {source.describe()}. {message}")


def _check_models(config: RunConfig, inherited: Models) -> None:
    """Build the later stages' models, without their memory."""
    models: dict[str, Any] = {name: s.model for name in KINDS if (s := getattr(config, name))}
    if vqgan := config.vqgan:
        numbers = range(1, len(models["decoder"].unets) + 1)
        models["decoder"] = models["decoder"].replace(
            vae=[vqgan.model if n in vqgan.unets else None for n in numbers]
        )
    for name, model in models.items():
        with torch.device("meta"):
            built = KINDS[name].from_config(model)
        for tensor, was, now in differences(_shapes(inherited.get(name, built)), _shapes(built)):
            raise ConfigError(
                f"The options change the {name} that is fine-tuned: {tensor} is {was or 'absent'} in it, "
                f"and would be {now or 'absent'}. Leave out those under {name}.model."
            )


def _shapes(model: Pretrained) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}


def _check_sampling(config: RunConfig) -> None:
    """Whether the final evaluation will be able to draw."""
    drawing, evaluation = config.drawing, config.evaluation
    if config.prior:
        prior = config.prior.model
        if max(evaluation.prior_timesteps, default=0) > prior.timesteps:
            raise ConfigError(f"evaluation.prior_timesteps should be at most the prior's {prior.timesteps}.")
        if drawing.prior_cond_scale != 1 and not prior.drop_prob:
            raise ConfigError("drawing.prior_cond_scale should be 1, or prior.model.cond_drop_prob above 0.")
    if config.decoder:
        decoder = config.decoder.model
        scales = per_unet("drawing.cond_scale", drawing.cond_scale, len(decoder.unets))
        drops_text = decoder.unets[0].cond_on_text_encodings and decoder.text_cond_drop_prob
        guided = scales[0] != 1 or evaluation.cond_scale not in (None, 1)
        if guided and not (decoder.unconditional or decoder.image_cond_drop_prob or drops_text):
            raise ConfigError(
                "drawing.cond_scale should be 1, or decoder.model.image_cond_drop_prob above 0."
            )
