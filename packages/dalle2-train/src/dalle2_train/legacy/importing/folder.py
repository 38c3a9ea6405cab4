"""Importing the predecessor's files into a folder like a run's."""

import shlex
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dalle2_clip_adapters import load_clip, save_clip
from dalle2_prior import DiffusionPrior
from dalle2_prior.config import PriorConfig
from dalle2_unet import Decoder
from dalle2_unet.config import DecoderConfig
from diffusion_core.clip import check_same_clip
from diffusion_core.errors import InputError
from diffusion_core.files import atomic_path

from ...engine.checkpoints import remote
from ...layout import CLIP, DECODER, PRIOR, check_out, holds, model_options, parts_in
from ...pipeline.config import PIPELINE_FILE, DALLE2Config, read_pipeline, write_pipeline
from ..configs.laion import LaionConfig, PriorSource, UnetSource
from ..configs.notices import no_effect
from .cascade import joined, picked
from .checkpoint import read_model

Models = dict[str, Any]  # The prior, the decoder or both, by their folders' names.


def import_into(
    out: Path,
    file: Path,
    config: Path | None,
    use_ema: bool,
    clip_name: str | None,
    unets: Sequence[int] = (),
) -> list[str]:
    """Add the file's model to `out`, and its CLIP if `out` has none. Returns the parts that were written.

    `unets` chooses among a decoder's; later ones extend the decoder in `out`. `file` may also be a config of
    dalle2-laion, which names the files.
    """
    check_out(out, "imported models", lambda name: name == PIPELINE_FILE or name in parts_in(out))
    if file.suffix.lower() == ".json":
        if config or unets:
            raise InputError(f"{file} names its own configs and Unets. Leave out --config and --unet.")
        return _import_laion(out, LaionConfig.from_json_path(file), use_ema, clip_name)
    model = read_model(file, config, use_ema, clip_name)
    if isinstance(model, DiffusionPrior):
        if unets:
            raise InputError(f"{file} holds a prior, which has no Unets. Leave out --unet.")
        return _write(out, {PRIOR: model})
    picks = picked(model, unets, file)
    extends = holds(out, DECODER) and min(unets, default=1) > 1
    if extends:
        _check_joins(out, DECODER, model)
        picks += picked(Decoder.from_pretrained(out / DECODER), (), out / DECODER)
    return _write(out, {DECODER: joined(picks)}, extends)


def _import_laion(out: Path, config: LaionConfig, use_ema: bool, clip_name: str | None) -> list[str]:
    _refuse_present(out, [part for part in (PRIOR, DECODER) if getattr(config, part)])  # Before downloading.
    clip: Any = config.clip
    if clip_name:
        clip = load_clip(config.clip.reading(clip_name)) if config.clip else clip_name

    def read(source: PriorSource | UnetSource, kind: type) -> Any:
        nonlocal clip
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            file = remote.download(source.load_model_from.place, Path(scratch))
            own = source.load_config_from
            own_file = own and remote.download(own.place, Path(tempfile.mkdtemp(dir=scratch)))
            model = read_model(file, own_file, use_ema, clip)
        if not isinstance(model, kind):
            raise InputError(f"{source.load_model_from.path} holds no {kind.__name__}. Check the config.")
        clip = model.clip or clip  # One CLIP serves all.
        return model

    models: Models = {}
    defaults: dict[str, Any] = {}
    if sources := config.decoder:
        picks = [
            pick
            for source in sources.unet_sources
            for pick in picked(read(source, Decoder), source.unet_numbers, source.load_model_from.path)
        ]
        models[DECODER] = decoder = joined(picks)
        steps = zip(sources.per_unet("default_sample_timesteps"), decoder.config.stages, strict=True)
        decoder.config = decoder.config.replace(
            sample_timesteps=tuple(count or stage.sample_timesteps for count, stage in steps)
        )
        scales = sources.per_unet("default_cond_scale")
        defaults["cond_scale"] = tuple(1.0 if scale is None else scale for scale in scales)
    if source := config.prior:
        models[PRIOR] = prior = read(source, DiffusionPrior)
        if source.default_sample_timesteps:
            prior.config = prior.config.replace(sample_timesteps=source.default_sample_timesteps)
        if source.default_cond_scale not in (None, 1) and not prior.config.drop_prob:
            no_effect("prior.default_cond_scale", "this prior never learned to predict without text")
        elif source.default_cond_scale is not None:
            defaults["prior_cond_scale"] = source.default_cond_scale
    pipeline: DALLE2Config = read_pipeline(out).replace(**defaults)
    written = _write(out, models)
    write_pipeline(out, pipeline)
    return written


def _refuse_present(out: Path, parts: Sequence[str]) -> None:
    for part in parts:
        if (out / part).exists():
            hint = " To add an upsampler to it, give --unet 2." * (part == DECODER)
            raise InputError(
                f"{out} already holds a {part}. Remove {out / part}, or give another --out.{hint}"
            )


def _write(out: Path, models: Models, extends: bool = False) -> list[str]:
    if not extends:
        _refuse_present(out, list(models))
    for part, model in models.items():
        _check_joins(out, part, model)
    clip = next((model.clip for model in models.values() if model.clip), None)
    parts = ({CLIP: clip} if clip and not holds(out, CLIP) else {}) | models
    for name, module in parts.items():
        aside = out / f".earlier-{name}"  # A folder cannot replace another in one step.
        with atomic_path(out / name) as draft:
            save_clip(module, draft) if name == CLIP else module.save_pretrained(draft)
            if (out / name).exists():
                (out / name).rename(aside)
        shutil.rmtree(aside, ignore_errors=True)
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
