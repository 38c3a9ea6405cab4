"""The config of a run that has not begun, and the models that it takes over from elsewhere."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from dalle2_clip_adapters import load_clip
from dalle2_data import Source
from diffusion_core.clip import check_same_clip
from diffusion_core.errors import InputError

from ...layout import CLIP, holds
from ...pipeline.config import read_pipeline
from ..config import RunConfig
from .checks import MODEL_CLASSES, check_stored_embeddings
from .defaults import defaults
from .hardware import Hardware
from .request import Models, Request
from .widths import Widths, config_of


def new_config(request: Request, source: Source, hardware: Hardware) -> tuple[RunConfig, Models]:
    request, inherited = _inherit(request)
    clip: Any = inherited.get(CLIP)
    tuned = {name: model.config for name, model in inherited.items() if name != CLIP}
    origin = {name: {"model": config.model_dump(mode="json")} for name, config in tuned.items()}
    if origin:
        origin["drawing"] = read_pipeline(request.get("init_from")).model_dump(mode="json")
    config = config_of(request.laid_on(defaults(request, source, hardware, origin)), Widths.of(source, clip))

    stored = config.data.embeddings == "stored"
    identity = source.clip_identity if stored else None
    if clip:
        identity = clip.identity
    for name, model in tuned.items():
        check_same_clip(clip=identity, **{f"the {name}'s CLIP": model.clip_identity})
    if clip and stored and source.has_image_embed:
        check_stored_embeddings(source, clip)
    return config, inherited


def _inherit(request: Request) -> tuple[Request, Models]:
    """The request with the CLIP that `--from` brings, and the models of `--from` and `--clip`."""
    origin, models = request.get("init_from"), {}
    if origin in request.loaders:
        models = request.loaders[origin]()
    elif origin:
        models = _trained_models(Path(origin))
        if holds(Path(origin), CLIP):
            own_clip = {"clip": {"pretrained": str(Path(origin, CLIP))}}
            request = replace(request, options=(own_clip, *request.options))
    if name := request.get("clip.pretrained"):
        models |= request.loaders[name]() if name in request.loaders else {CLIP: load_clip(str(name))}
    return request, models


def _trained_models(run: Path) -> Models:
    models = {
        name: kind.from_pretrained(run / name) for name, kind in MODEL_CLASSES.items() if holds(run, name)
    }
    if not models:
        raise InputError(f"{run} holds no trained prior or decoder. Give --from a finished run.")
    return models
