"""Imported models in a folder laid out like a run's, which a prior and a decoder can share."""

import shlex
from pathlib import Path

from dalle2_clip_adapters import load_clip
from dalle2_prior import DiffusionPrior
from dalle2_prior.config import PriorConfig
from dalle2_unet import Decoder
from dalle2_unet.config import DecoderConfig
from diffusion_core.clip import check_same_clip
from diffusion_core.errors import InputError
from diffusion_core.files import atomic_path, read_json

from ...drawing.config import PIPELINE_FILE
from ...layout import CLIP, DECODER, MODEL_FILE, PARTS, PRIOR, holds
from .checkpoint import import_checkpoint

_LITTER = (".", "Thumbs.db", "desktop.ini")


def import_into(
    out: Path, file: Path, config: Path | None, use_ema: bool, clip_name: str | None
) -> list[str]:
    """Add the file's model to `out`, and its CLIP if `out` has none. Returns the parts that were written."""
    _check_usable(out)
    model = import_checkpoint(file, config, use_ema=use_ema, clip=load_clip(clip_name) if clip_name else None)
    part = PRIOR if isinstance(model, DiffusionPrior) else DECODER
    if (out / part).exists():
        raise InputError(f"{out} already holds a {part}. Remove {out / part}, or give another --out.")
    _check_joins(out, part, model)
    parts = {CLIP: model.clip} if model.clip and not holds(out, CLIP) else {}
    try:
        for name, module in (parts | {part: model}).items():
            with atomic_path(out / name) as draft:
                module.save_pretrained(draft)  # type: ignore[union-attr]
    except OSError as error:
        raise InputError(f"Cannot write to {out}: {error.strerror}. Give another --out.") from error
    return [*parts, part]


def _check_usable(out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Give --out a new folder.")
    for entry in out.iterdir() if out.exists() else ():
        ours = entry.name == PIPELINE_FILE or (entry.name in PARTS and holds(out, entry.name))
        if not ours and not entry.name.startswith(_LITTER):
            raise InputError(
                f"{out} holds something other than imported models, such as {entry.name}. "
                "Give --out a new or empty folder."
            )


def _check_joins(out: Path, part: str, model: Decoder | DiffusionPrior) -> None:
    """The new model and what `out` holds must speak of the same embeddings."""
    configs: dict[str, DecoderConfig | PriorConfig] = {f"the new {part}": model.config}
    for name, config_class in ((PRIOR, PriorConfig), (DECODER, DecoderConfig)):
        if holds(out, name):
            configs[str(out / name)] = config_class.model_validate(
                read_json(out / name / MODEL_FILE).get("config")
            )
    identities = {name: config.clip_identity for name, config in configs.items()}
    widths = {name: _embedding_width(config) for name, config in configs.items()}
    # A model that came with the CLIP speaks for it, which spares holding a second one in memory.
    if holds(out, CLIP) and not any(list(identities.values())[1:]):
        clip = load_clip(out / CLIP)
        identities[str(out / CLIP)], widths[str(out / CLIP)] = clip.identity, clip.dim_latent
    try:
        check_same_clip(**identities)
    except InputError as error:
        remedy = f" If it is one CLIP saved at two precisions, add --clip {shlex.quote(str(out / CLIP))}."
        raise InputError(f"{error}{remedy * holds(out, CLIP)}") from None
    if len(set(widths.values())) > 1:
        found = ", ".join(f"{width or 'none'} in {name}" for name, width in widths.items())
        raise InputError(f"These parts have embeddings of different widths: {found}. Give another --out.")


def _embedding_width(config: DecoderConfig | PriorConfig) -> int | None:
    if isinstance(config, PriorConfig):
        return config.net.embed_dim
    return None if config.unconditional else config.unets[0].image_embed_dim
