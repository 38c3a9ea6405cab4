"""The config of a run that has not begun, and the models that it takes over from elsewhere."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from dalle2_clip_adapters import load_clip
from dalle2_data import Source
from diffusion_core.clip import Clip, check_same_clip
from diffusion_core.errors import ConfigError, InputError

from ...layout import CLIP, holds
from ...pipeline.config import read_pipeline
from ...stages import SPECS
from ...stages.clip import ClipStage, input_widths
from ..config import RunConfig
from .checks import check_stored_embeddings
from .defaults import defaults
from .hardware import Hardware
from .presets import NO_PRESET
from .request import Models, Request


def new_config(request: Request, source: Source, hardware: Hardware) -> tuple[RunConfig, Models]:
    request, inherited = _inherit(request)
    clip = inherited.get(CLIP)
    tuned = {name: model.config for name, model in inherited.items() if name != CLIP}
    origin = {name: model.model_dump(mode="json") for name, model in tuned.items()}
    base = defaults(request, source, hardware, origin)
    if origin and request.get("preset") != NO_PRESET:
        base["drawing"] = read_pipeline(request.get("init_from")).model_dump(mode="json")
    config = fitted(request.laid_on(base), source, clip, request.classes)

    stored = config.data.embeddings == "stored"
    identity = source.clip_identity if stored else None
    if clip:
        identity = clip.identity
    for name, model in tuned.items():
        check_same_clip(clip=identity, **{f"the {name}'s CLIP": model.clip_identity})
    if clip and stored and source.has_image_embed:
        check_stored_embeddings(source, clip)
    return config, inherited


def fitted(config: RunConfig, source: Source, clip: Clip | None, classes: Sequence[type] = ()) -> RunConfig:
    """`config` with the widths of its models' inputs. `clip` is the pretrained CLIP, if the run has one."""
    widths, sections = input_widths(ClipStage.of(config), clip, source), {}
    for name, spec in config.specs.items():
        try:
            sections[name] = spec.fitted(widths, classes)
        except ConfigError as error:
            raise ConfigError(f"In {name}.model, {error}") from None
    return config.replace(**sections)


def _inherit(request: Request) -> tuple[Request, Models]:
    """The request with the CLIP that `--from` brings, and the models of `--from` and `--clip`."""
    origin, models = request.get("init_from"), {}
    if origin in request.loaders:
        models = request.loaders[origin]()
    elif origin:
        models = _trained_models(Path(origin), request.classes)
        if holds(Path(origin), CLIP):
            own_clip = {CLIP: {"pretrained": str(Path(origin, CLIP))}}
            request = replace(request, options=(own_clip, *request.options))
    if (name := request.get("clip.pretrained")) and name in request.loaders:
        models |= request.loaders[name]()
    elif name:
        models[CLIP] = load_clip(str(name), classes=request.classes)
    return request, models


def _trained_models(run: Path, classes: Sequence[type]) -> Models:
    found = {name: spec.load(run / name, classes) for name, spec in SPECS.items() if holds(run, name)}
    if not (models := {name: model for name, model in found.items() if model is not None}):
        raise InputError(f"{run} holds no trained prior or decoder. Give --from a finished run.")
    return models
