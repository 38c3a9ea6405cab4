"""A run's config: the user's options on top of a preset or, once the run has begun, of its stored config."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from dalle2_clip_adapters import load_clip
from dalle2_data import Source
from diffusion_core.clip import Clip
from diffusion_core.errors import ConfigError, InputError

from ...layout import CLIP, holds
from ...pipeline.config import read_pipeline
from ...stages import SPECS
from ...stages.clip import ClipStage, input_widths
from ...stages.options import FIXED_FROM_THE_START
from ...stages.spec import Settings
from ..config import RunConfig
from ..folder import RunFolder
from .defaults import NO_PRESET, Hardware, defaults
from .request import Models, Request
from .settings import differences, from_paths, lookup

# What `defaults` must be told again, to plan as it did at first.
_FIRST_CHOICES = ("preset", "data.embeddings", "data.max_samples", "clip.pretrained")


def new_config(request: Request, source: Source, hardware: Hardware) -> tuple[RunConfig, Models]:
    request, inherited = _inherit(request)
    origin = {name: model.config.model_dump(mode="json") for name, model in inherited.items() if name != CLIP}
    base = defaults(request, source, hardware, origin)
    if origin and request.get("preset") != NO_PRESET:
        base["drawing"] = read_pipeline(request.get("init_from")).model_dump(mode="json")
    return fitted(request.laid_on(base), source, inherited.get(CLIP), request.classes), inherited


def fitted(config: RunConfig, source: Source, clip: Clip | None, classes: Sequence[type] = ()) -> RunConfig:
    """`config` with the widths of its models' inputs. `clip` is the pretrained CLIP, if the run has one."""
    widths, sections = input_widths(ClipStage.of(config), clip, source), {}
    for name, spec in config.specs.items():
        try:
            sections[name] = spec.fitted(widths, classes)
        except ConfigError as error:
            raise ConfigError(f"{name}.model: {error}") from None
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


def resumed_config(folder: RunFolder, request: Request, source: Source, hardware: Hardware) -> RunConfig:
    old, specs = folder.config.model_dump(mode="json"), folder.config.specs
    # The sections that the request adds, or gives a new image size, come from the preset again.
    renewed = [name for name in SPECS if name not in specs and (request.command == name or request.get(name))]
    sizes = {name: spec.image_size for name, spec in specs.items() if spec.image_size}
    if resized := request.image_size not in (None, *sizes.values()):
        _check_change(folder, "--image-size", next(iter(sizes.values()), None), request.image_size)
        renewed += sizes
    preset = _preset_again(old, request, source, hardware) if renewed or resized else {}
    config = request.laid_on(old | {name: preset.get(name) for name in renewed})

    clip = request.clip
    if clip is None and lookup(old, "clip.pretrained"):
        clip = load_clip(folder.clip, classes=request.classes)
    config = fitted(config, source, clip, request.classes)
    # An older release may have left a width unstated, and filling it in is no change.
    before = fitted(folder.config, source, clip, request.classes)
    for change in differences(before.model_dump(mode="json"), config.model_dump(mode="json")):
        _check_change(folder, *change)
    return config


def _preset_again(old: Settings, request: Request, source: Source, hardware: Hardware) -> Settings:
    if old["init_from"]:
        raise ConfigError("A run that fine-tunes keeps the models and the image size that it began with.")
    first_choices = from_paths({path: lookup(old, path) for path in _FIRST_CHOICES})
    return defaults(replace(request, options=(*request.options, first_choices)), source, hardware, {})


def _check_change(folder: RunFolder, path: str, was: object, now: object) -> None:
    """Refuses a change to a fixed option, to something inside one, or to a section that holds one."""
    begun = [folder.config.spec_of(stage) for stage in folder.begun & folder.config.stages.keys()]
    for fixed in *FIXED_FROM_THE_START, *(option for spec in begun for option in spec.fixes):
        if f"{path}.".startswith(f"{fixed}.") or fixed.startswith(f"{path}."):
            raise ConfigError(
                f"{folder.path} was begun with {_told(path, was)}, and cannot go on with {_told(path, now)}. "
                "Leave that option as it was, or give a new --out."
            )


def _told(path: str, value: object) -> str:
    if value is None:
        return f"no {path}"
    return f"a {path}" if isinstance(value, dict) else f"{path} {value}"
