"""Faults that would otherwise show only after earlier stages have trained."""

from typing import Any

import torch
import torch.nn.functional as F

from dalle2_clip_adapters.base import ClipModel
from dalle2_data import Source
from dalle2_prior import DiffusionPrior
from dalle2_unet import Decoder
from dalle2_unet.config.decoder import per_unet
from diffusion_core.clip import check_same_clip
from diffusion_core.errors import ConfigError, InputError
from diffusion_core.pretrained import Pretrained

from ...layout import CLIP, DECODER, PRIOR, VQGAN
from ..config import RunConfig
from .request import Models
from .settings import differences

MODEL_CLASSES: dict[str, type[Pretrained]] = {PRIOR: DiffusionPrior, DECODER: Decoder}

# Why a command, or a run's part, has nothing to train on.
LACKS = {
    CLIP: "A CLIP trains on pictures with captions, and not with --clip or --from.",
    PRIOR: "The prior needs stored text embeddings, or captions and a CLIP (--clip).",
    VQGAN: "A VQGAN needs pictures.",
    DECODER: "The decoder needs pictures.",
    "run": "Give pictures; or embeddings with text embeddings, or with captions and --clip.",
}

# Resizing by another library moves an embedding a little; another CLIP gives a cosine near 0.
_SAME_CLIP_COSINE = 0.7


def check_run(config: RunConfig, source: Source, inherited: Models) -> None:
    if lack := _what_the_data_lacks(config, source):
        raise InputError(f"Cannot train on {source}. {lack}")
    _check_models(config, inherited)
    _check_sampling(config)


def check_stored_embeddings(source: Source, clip: ClipModel) -> None:
    """Refuse embeddings that `clip` did not make. Outside files do not say which did, so compare a few."""
    check_same_clip(**{"--clip": clip.identity, "the data's embeddings": source.clip_identity})
    batch = next(source.scan(8, image_size=clip.image_size if source.has_images else None))
    stored, fresh = batch.image_embed, None
    if batch.images is not None:
        fresh = clip.embed_image(batch.images).image_embed
    elif batch.captions and batch.text_embed is not None:
        stored, fresh = batch.text_embed, clip.embed_text(batch.captions).text_embed
    if stored is None or stored.shape[-1] != clip.dim_latent:
        mismatch = "have another width than"
    elif fresh is not None and F.cosine_similarity(stored.to(fresh), fresh).mean() < _SAME_CLIP_COSINE:
        mismatch = "differ from"
    else:
        return
    raise InputError(
        f"The data's embeddings {mismatch} those of this CLIP. Give the --clip that made them, "
        "or embed anew with --set data.embeddings=once."
    )


def _what_the_data_lacks(config: RunConfig, source: Source) -> str | None:
    mode, decoder = config.data.embeddings, config.decoder and config.decoder.model
    own_clip = CLIP in config.stages
    if own_clip and not (source.has_images and source.has_captions):
        return LACKS[CLIP]
    if decoder and not source.has_images:
        return LACKS[DECODER]
    if mode == "stored" and (own_clip or not source.has_image_embed):
        return "data.embeddings is stored, which takes data with image embeddings, and no new CLIP."
    reads_embeds = config.prior or (decoder and not decoder.unconditional)
    if reads_embeds and mode != "stored" and not (config.clip and source.has_images):
        return "Nothing makes the image embeddings. Give pictures and --clip NAME, or stored embeddings."
    reads_text = config.prior or (decoder and any(unet.cond_on_text_encodings for unet in decoder.unets))
    has_text = (config.clip and source.has_captions) or (source.has_text_embed and mode != "once")
    if reads_text and not has_text:
        return "The models read text. Give captions and --clip NAME, or stored text embeddings."
    return None


def _check_models(config: RunConfig, inherited: Models) -> None:
    """Build the later stages' models, without their memory."""
    models: dict[str, Any] = {}
    if config.prior:
        models[PRIOR] = config.prior.model
    if config.decoder:
        models[DECODER] = config.decoder.model
    if config.decoder and config.vqgan:
        vaes = config.vqgan.for_each_unet(config.vqgan.model, len(config.decoder.train))
        models[DECODER] = config.decoder.model.replace(vae=vaes)
    for name, model in models.items():
        with torch.device("meta"):
            built = MODEL_CLASSES[name].from_config(model)
        if name in inherited and (
            change := next(differences(_shapes(inherited[name]), _shapes(built)), None)
        ):
            tensor, was, now = change
            raise ConfigError(
                f"The options change the {name} that is fine-tuned: {tensor} is {was or 'absent'} in it, "
                f"and would be {now or 'absent'}. Leave out those under {name}.model."
            )


def _shapes(model: Pretrained) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}


def _check_sampling(config: RunConfig) -> None:
    """Whether the final evaluation will be able to draw."""
    drawing = config.drawing
    if config.prior:
        prior = config.prior.model
        if max(config.evaluation.prior_timesteps, default=0) > prior.timesteps:
            raise ConfigError(f"evaluation.prior_timesteps should be at most the prior's {prior.timesteps}.")
        if drawing.prior_cond_scale != 1 and not prior.drop_prob:
            raise ConfigError("drawing.prior_cond_scale should be 1, or prior.model.cond_drop_prob above 0.")
    if config.decoder:
        decoder = config.decoder.model
        scales = per_unet("drawing.cond_scale", drawing.cond_scale, len(decoder.unets))
        drops_text = decoder.unets[0].cond_on_text_encodings and decoder.text_cond_drop_prob
        if scales[0] != 1 and not (decoder.unconditional or decoder.image_cond_drop_prob or drops_text):
            raise ConfigError(
                "drawing.cond_scale should be 1, or decoder.model.image_cond_drop_prob above 0."
            )
