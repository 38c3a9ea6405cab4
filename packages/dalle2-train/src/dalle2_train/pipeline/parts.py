"""A CLIP, a prior and a decoder together: whether they fit, and the folder that holds them."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dalle2_clip_adapters import load_clip, save_clip
from dalle2_prior import DiffusionPrior
from dalle2_unet import Decoder
from diffusion_core.clip import Clip, check_same_clip
from diffusion_core.errors import CheckpointError, InputError
from diffusion_core.files import PathLike
from diffusion_core.model_folder import CONFIG_FILE

from ..layout import CLIP, DECODER, PRIOR, holds, is_run, parts_in


class Models(NamedTuple):
    """The fields are named as their folders are. An unfinished run may lack any of them."""

    clip: Clip | None
    prior: DiffusionPrior | None
    decoder: Decoder | None


def check_parts(prior: DiffusionPrior | None, decoder: Decoder) -> None:
    """Refuse a prior whose embeddings the decoder cannot read."""
    if not isinstance(decoder, Decoder):
        raise InputError(f"decoder is a {type(decoder).__name__}, but should be a Decoder.")
    if prior is None:
        return
    if not isinstance(prior, DiffusionPrior):
        raise InputError(f"prior is a {type(prior).__name__}, but should be a DiffusionPrior.")
    if decoder.config.unconditional:
        raise InputError("prior is given, but should be None: an unconditional decoder takes no embedding.")
    check_same_clip(prior=prior.config.clip_identity, decoder=decoder.config.clip_identity)
    first = decoder.config.unets[0]
    if first.cond_on_image_embeds and first.image_embed_dim != prior.image_embed_dim:
        raise InputError(
            f"prior generates embeddings of width {prior.image_embed_dim}, but decoder takes "
            f"{first.image_embed_dim}. Use a prior and a decoder that were trained with the same CLIP."
        )


def load_models(folder: Path, clip: Clip | PathLike | None = None, classes: Sequence[type] = ()) -> Models:
    """Load whichever parts the folder holds. Prior and decoder get `clip`, or else the folder's own."""
    clip = folder / CLIP if clip is None and holds(folder, CLIP) else clip
    clip = load_clip(clip, classes=classes) if isinstance(clip, str | os.PathLike) else clip
    given: dict[str, Any] = {"clip": clip, "classes": classes}
    prior = DiffusionPrior.from_pretrained(folder / PRIOR, **given) if holds(folder, PRIOR) else None
    decoder = Decoder.from_pretrained(folder / DECODER, **given) if holds(folder, DECODER) else None
    return Models(clip, prior, decoder)


def save_models(folder: Path, models: Models) -> None:
    """Refuses a folder in which another model's part would stay, and be loaded with these."""
    parts = {name for name, part in models._asdict().items() if part is not None}
    if stale := sorted(parts_in(folder) - parts):
        raise CheckpointError(
            f"{folder} holds another model's {' and '.join(stale)}, which this model has none to replace. "
            "Save to a new folder, or move that away."
        )
    if models.clip is not None:
        save_clip(models.clip, folder / CLIP)
    for name in sorted(parts - {CLIP}):
        getattr(models, name).save_pretrained(folder / name)


def why_no_decoder(folder: Path) -> str:
    if is_run(folder):
        return (
            f"{folder} is a run that has not finished its decoder. Repeat its training command to finish "
            "it, or make a model of its checkpoints with `dalle2-train export RUN --out DIR`."
        )
    if (folder / CONFIG_FILE).is_file():
        return f"{folder} holds one model alone. Give the folder that has clip, prior and decoder in it."
    return f"{folder} holds no decoder. Give a folder that `dalle2-train run`, `export` or `import` wrote."
