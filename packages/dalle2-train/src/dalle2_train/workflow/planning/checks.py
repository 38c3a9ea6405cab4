"""Faults that would otherwise show only after earlier stages have trained."""

import warnings
from collections.abc import Sequence

import torch
import torch.nn.functional as F

from dalle2_data import Source
from diffusion_core.clip import Clip, check_same_clip
from diffusion_core.errors import ConfigError, InputError

from ...layout import CLIP
from ..config import RunConfig
from .request import Models
from .settings import differences

# Resizing by another library moves an embedding a little; another CLIP gives a cosine near 0.
_SAME_CLIP_COSINE = 0.7


def check_run(config: RunConfig, source: Source, inherited: Models, classes: Sequence[type]) -> None:
    if lack := _what_the_data_lacks(config, source):
        raise InputError(f"Cannot train on {source}. {lack}")
    for spec in config.specs.values():
        spec.check(config)
    _check_models(config, inherited, classes)
    _warn_of_unused(classes, config)


def check_stored_embeddings(source: Source, clip: Clip) -> None:
    """Refuse embeddings that `clip` did not make. Outside files do not say which did, so compare a few."""
    check_same_clip(**{"--clip": clip.identity, "the data's embeddings": source.clip_identity})
    batch = next(source.scan(8, image_size=clip.image_size if source.has_images else None))
    stored, fresh = batch.image_embed, None
    if batch.images is not None:
        fresh = clip.embed_image(batch.images)[0]
    elif batch.captions and batch.text_embed is not None:
        stored, fresh = batch.text_embed, clip.embed_text(batch.captions)[0]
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
    mode, has_clip = config.data.embeddings, CLIP in config.specs
    specs = [spec for spec in config.specs.values() if spec.stages]
    for spec in specs:
        if not spec.can_train_on(source):
            return spec.needs
    if mode == "stored" and (CLIP in config.stages or not source.has_image_embed):
        return "data.embeddings is stored, which takes data with image embeddings, and no new CLIP."
    has_embeds = mode == "stored" or (has_clip and source.has_images)
    if not has_embeds and any(spec.reads_image_embeds for spec in specs):
        return "Nothing makes the image embeddings. Give pictures and --clip NAME, or stored embeddings."
    has_text = (has_clip and source.has_captions) or (source.has_text_embed and mode != "once")
    if not has_text and any(spec.reads_text for spec in specs):
        return "The models read text. Give captions and --clip NAME, or stored text embeddings."
    return None


def _check_models(config: RunConfig, inherited: Models, classes: Sequence[type]) -> None:
    for name, spec in config.specs.items():
        # The meta device takes no memory, but a user's constructor may read the values of a tensor.
        with torch.device("cpu" if classes else "meta"):
            built = spec.outline(config, classes)
        if built is None or name not in inherited:
            continue
        for tensor, was, now in differences(_shapes(inherited[name]), _shapes(built)):
            raise ConfigError(
                f"The options change the {name} that is fine-tuned: {tensor} is {was or 'absent'} in it, "
                f"and would be {now or 'absent'}. Leave out those under {name}.model."
            )


def _shapes(model: torch.nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}


def _warn_of_unused(classes: Sequence[type], config: RunConfig) -> None:
    """Passing a network's class does not select it, and the preset's network would train in silence."""
    options = config.model_dump_json()
    for each in classes:
        kind = getattr(getattr(each, "config_class", None), "model_fields", {}).get("kind")
        if kind and f'"kind":"{kind.default}"' not in options:
            warnings.warn(
                f"This run does not use {each.__name__}. To train it, set decoder.model.unets.kind or "
                f"prior.model.net.kind to {kind.default!r}.",
                stacklevel=1,
            )
