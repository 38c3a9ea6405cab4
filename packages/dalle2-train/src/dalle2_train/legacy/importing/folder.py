"""Imported models in a folder laid out like a run's, which a prior and a decoder can share."""

import shlex
from pathlib import Path
from typing import Any

from dalle2_clip_adapters import load_clip
from dalle2_prior import DiffusionPrior
from dalle2_prior.config import PriorConfig
from dalle2_unet import Decoder
from dalle2_unet.config import DecoderConfig
from diffusion_core.clip import check_same_clip
from diffusion_core.errors import InputError
from diffusion_core.files import atomic_path

from ...layout import CLIP, DECODER, PRIOR, check_out, holds, model_options, parts_in
from ...pipeline.config import PIPELINE_FILE
from .checkpoint import import_checkpoint


def import_into(
    out: Path, file: Path, config: Path | None, use_ema: bool, clip_name: str | None
) -> list[str]:
    """Add the file's model to `out`, and its CLIP if `out` has none. Returns the parts that were written."""
    check_out(out, "imported models", lambda name: name == PIPELINE_FILE or name in parts_in(out))
    model = import_checkpoint(file, config, use_ema=use_ema, clip=load_clip(clip_name) if clip_name else None)
    part = PRIOR if isinstance(model, DiffusionPrior) else DECODER
    if (out / part).exists():
        raise InputError(f"{out} already holds a {part}. Remove {out / part}, or give another --out.")
    _check_joins(out, part, model)
    parts: dict[str, Any] = {CLIP: model.clip} if model.clip and not holds(out, CLIP) else {}
    parts[part] = model
    for name, module in parts.items():
        with atomic_path(out / name) as draft:
            module.save_pretrained(draft)
    return list(parts)


def _check_joins(out: Path, part: str, model: Decoder | DiffusionPrior) -> None:
    """The new model and what `out` holds must use the same CLIP."""
    kinds: dict[str, type[PriorConfig | DecoderConfig]] = {PRIOR: PriorConfig, DECODER: DecoderConfig}
    earlier = {
        str(out / name): kind.model_validate(model_options(out, name))
        for name, kind in kinds.items()
        if holds(out, name)
    }
    configs = {f"the new {part}": model.config, **earlier}
    identities = {name: config.clip_identity for name, config in configs.items()}
    widths = {name: _embedding_width(config) for name, config in configs.items()}
    # If an earlier model records the CLIP's identity, the CLIP need not be loaded a second time.
    if holds(out, CLIP) and not any(config.clip_identity for config in earlier.values()):
        clip = load_clip(out / CLIP)
        identities[str(out / CLIP)], widths[str(out / CLIP)] = clip.identity, clip.dim_latent
    try:
        check_same_clip(**identities)
    except InputError as error:
        if not holds(out, CLIP):
            raise
        flag = f"--clip {shlex.quote(str(out / CLIP))}"
        raise InputError(f"{error} If it is one CLIP saved at two precisions, add {flag}.") from None
    if len(set(widths.values())) > 1:
        found = ", ".join(f"{width or 'none'} in {name}" for name, width in widths.items())
        raise InputError(f"These parts have embeddings of different widths: {found}. Give another --out.")


def _embedding_width(config: DecoderConfig | PriorConfig) -> int | None:
    if isinstance(config, PriorConfig):
        return config.net.embed_dim
    return None if config.unconditional else config.unets[0].image_embed_dim
