"""A run's config: the user's options on top of a preset or, once the run has begun, of its stored config."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from dalle2_clip_adapters import load_clip
from dalle2_data import Source
from dalle2_prior import DiffusionPrior
from dalle2_unet import Decoder
from diffusion_core.clip import Clip
from diffusion_core.errors import ConfigError, InputError

from ..engine.runtime import Runtime
from ..layout import CLIP, DECODER, PRIOR, parts_in
from ..pipeline.config import read_pipeline
from ..stages import SPECS
from ..stages.spec import Settings, Situation, Training
from .config import FINETUNE, NO_PRESET, RunConfig, differences, from_paths, load_preset, lookup, trainings
from .folder import RunFolder
from .request import Models, Request

_MOST_WORKERS = 8
# A rough figure, and it only has to pick among presets that lie 30 times or more apart in cost.
_CORES_PER_GPU = 200
_HELD_OUT_SHARE, _MOST_HELD_OUT, _FEWEST_TO_SPLIT = 0.05, 1000, 100
# These cannot change once anything has been trained or embedded. Each stage adds its own `fixes`.
_FIXED_FROM_THE_START = (
    *("preset", "seed", "init_from", "clip.pretrained", "clip.model"),
    *("data.held_out", "data.max_samples", "data.embeddings"),
)
# What `defaults` must be told again, to plan as it did at first.
_FIRST_CHOICES = ("preset", "data.embeddings", "data.max_samples", "clip.pretrained")
_FINE_TUNED: dict[str, Any] = {PRIOR: DiffusionPrior, DECODER: Decoder}  # What --from trains further.


class Hardware(NamedTuple):
    processes: int
    gpus: int
    cores: int  # Of this machine.
    neighbours: int = 1  # The number of processes on this machine.

    @classmethod
    def of(cls, runtime: Runtime) -> "Hardware":
        processes = runtime.num_processes
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        # A laptop's GPU is nearer to its cores than to the cards that the larger presets are for.
        gpus = 0 if runtime.device.type in ("cpu", "mps") else processes
        return cls(processes, gpus, cores, int(os.environ.get("LOCAL_WORLD_SIZE", "1")))

    @property
    def workers(self) -> int:
        """Readers per process. Without a GPU the cores are training."""
        return min(_MOST_WORKERS, self.cores // self.neighbours) if self.gpus else 0


def choose_preset(gpus: int, cores: int, minutes: float | None, samples: int) -> str:
    """The largest preset that the time can train and the data can fill."""
    if gpus:
        cores = gpus * _CORES_PER_GPU
    minutes = minutes or (60 if gpus else 10)
    core_hours = cores * minutes / 60
    if gpus and core_hours >= 12 * _CORES_PER_GPU and samples >= 100_000:
        return "base"
    return "small" if core_hours >= 24 else "tiny"


def defaults(request: Request, source: Source, hardware: Hardware, origin: Settings) -> Settings:
    """A preset, fitted to the data and the hardware. `origin` has the options of each fine-tuned model."""
    source = request.data_section().used_part(source)
    automatic = choose_preset(hardware.gpus, hardware.cores, _minutes(request), source.count)
    name = request.get("preset") or (FINETUNE if origin else automatic)
    if request.image_size and (origin or name == NO_PRESET or not source.has_images):
        raise ConfigError("--image-size shapes only a preset's new decoder. Leave it out.")
    if name == FINETUNE and not origin:
        raise ConfigError(f"The {name} preset has no models of its own. Add --from RUN.")
    preset = load_preset(name)
    if name == NO_PRESET:
        preset |= {section: {"model": model} for section, model in origin.items() if request.get(section)}
        stored = source.has_image_embed
    else:
        situation = Situation(source, request.command, request.get, request.image_size, origin)
        # The last stage comes first, because an earlier one may exist only to serve it.
        for section, spec in reversed(SPECS.items()):
            spec.fit_preset(preset, situation)
            if not preset[section] and (request.get(f"{section}.train") or request.get(f"{section}.model")):
                raise ConfigError(
                    f"There are options for a {section} that this run does not train. {spec.needs}"
                )
        stored = situation.uses_stored_embeddings

    count = source.count
    held_out = min(int(count * _HELD_OUT_SHARE), _MOST_HELD_OUT) if count >= _FEWEST_TO_SPLIT else 0
    embeddings = "stored" if stored else "once"
    preset["data"] = {"embeddings": embeddings, "held_out": held_out, "workers": hardware.workers}
    # A batch that is larger than the data would only repeat it. The tiny preset's would leave a GPU idle.
    most = max((count - held_out) // hardware.processes, 2)
    factor = 4 if hardware.gpus and name == "tiny" else 1
    for training in trainings(preset):
        training["batch_size"] = min(training.get("batch_size", Training().batch_size) * factor, most)
    return preset


def _minutes(request: Request) -> float | None:
    """A value that is not a number is refused later, with the other wrong values."""
    try:
        return float(request.get("minutes"))
    except (TypeError, ValueError):
        return None


def new_config(request: Request, source: Source, hardware: Hardware) -> tuple[RunConfig, Models]:
    """The config, and the models that `--from` and `--clip` bring."""
    run, models = str(request.get("init_from") or ""), {}
    if run in request.loaders:
        models = request.loaders[run]()
    elif run:
        parts = parts_in(Path(run))
        for name in sorted(parts & _FINE_TUNED.keys()):
            models[name] = _FINE_TUNED[name].from_pretrained(Path(run, name), classes=request.classes)
        if not models:
            raise InputError(f"{run} holds no trained prior or decoder. Give --from a finished run.")
        if CLIP in parts:
            request = request.over({CLIP: {"pretrained": str(Path(run, CLIP))}})
    if (name := str(request.get("clip.pretrained") or "")) in request.loaders:
        models |= request.loaders[name]()
    elif name:
        models[CLIP] = request.clip or load_clip(name, classes=request.classes)

    origin = {name: model.config.model_dump(mode="json") for name, model in models.items() if name != CLIP}
    base = defaults(request, source, hardware, origin)
    if origin and request.get("preset") != NO_PRESET:
        base["drawing"] = read_pipeline(run).model_dump(mode="json")
    return fitted(request.laid_on(base), source, models.get(CLIP), request.classes), models


def fitted(config: RunConfig, source: Source, clip: Clip | None, classes: Sequence[type] = ()) -> RunConfig:
    """`config` with the widths of its models' inputs. `clip` is the pretrained CLIP, if the run has one."""
    widths, sections = _widths(config, source, clip), {}
    for name, spec in config.specs.items():
        model: Any = getattr(spec, "model", None)
        if hasattr(model, "fitted"):
            try:
                sections[name] = spec.replace(model=model.resolved(classes).fitted(*widths))
            except ConfigError as error:
                raise ConfigError(f"{name}.model: {error}") from None
    return config.replace(**sections)


def _widths(config: RunConfig, source: Source, clip: Clip | None) -> tuple[int | None, int | None]:
    """Of the embeddings and of the token encodings: those of the run's CLIP, or else the stored ones."""
    if CLIP in config.stages:
        model = getattr(config, CLIP).model
        return model.dim_latent, model.dim_text
    image = text = None
    if (source.has_image_embed or source.has_text_embed) and (batch := next(source.scan(8), None)):
        image, text = (None if x is None else x.shape[-1] for x in (batch.image_embed, batch.text_embed))
    if clip is None:
        return image, text
    return clip.dim_latent, text if text and not source.has_captions else clip.embed_text(["a"])[1].shape[-1]


def resumed_config(folder: RunFolder, request: Request, source: Source, hardware: Hardware) -> RunConfig:
    old, specs = folder.config.model_dump(mode="json"), folder.config.specs
    # The sections that the request adds, or gives a new image size, come from the preset again.
    renewed = [name for name in SPECS if name not in specs and (request.command == name or request.get(name))]
    sizes = {name: each[-1] for name in specs if (each := lookup(old, f"{name}.model.image_sizes"))}
    if resized := request.image_size not in (None, *sizes.values()):
        _check_change(folder, "--image-size", next(iter(sizes.values()), None), request.image_size)
        renewed += sizes
    preset = {}
    if renewed or resized:
        if old["init_from"]:
            raise ConfigError("A run that fine-tunes keeps the models and the image size that it began with.")
        first_choices = from_paths({path: lookup(old, path) for path in _FIRST_CHOICES})
        preset = defaults(replace(request, options=(*request.options, first_choices)), source, hardware, {})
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


def _check_change(folder: RunFolder, path: str, was: object, now: object) -> None:
    """Refuses a change to a fixed option, to something inside one, or to a section that holds one."""
    begun = [folder.config.spec_of(stage) for stage in folder.begun & folder.config.stages.keys()]
    for fixed in *_FIXED_FROM_THE_START, *(option for spec in begun for option in spec.fixes):
        if f"{path}.".startswith(f"{fixed}.") or fixed.startswith(f"{path}."):
            raise ConfigError(
                f"{folder.path} was begun with {_told(path, was)}, and cannot go on with {_told(path, now)}. "
                "Leave that option as it was, or give a new --out."
            )


def _told(path: str, value: object) -> str:
    if value is None:
        return f"no {path}"
    return f"a {path}" if isinstance(value, dict) else f"{path} {value}"
