"""A run's config: the user's options on top of a preset or, once the run has begun, of its stored config."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from dalle2_clip_adapters import load_clip
from dalle2_data import Source
from dalle2_data.files.names import as_url
from diffusion_core.clip import Clip
from diffusion_core.errors import CheckpointError, ConfigError

from ..engine import launcher
from ..engine.checkpoints.remote import first_format
from ..engine.runtime import Runtime, device_memory
from ..layout import CLIP, DECODER, PRIOR, holds, unet_stage
from ..stages import SPECS
from ..stages.spec import Settings, Situation, Training
from .config import (
    ADAPT,
    COLLECTION,
    DISTILL,
    FINETUNE,
    FINETUNE_LARGE,
    NO_PRESET,
    TINY,
    TUNING_PRESETS,
    RunConfig,
    differences,
    from_paths,
    has_variants,
    load_preset,
    lookup,
    merged,
    trainings,
)
from .distilling import check_origin, with_students
from .folder import RunFolder
from .old_prompts import captions_in
from .origin import Inheritance, autoencoder_of, inherit
from .request import MODEL_NAMES, VAE, Models, Request

_MOST_WORKERS = 8
# A rough figure, and it only has to pick among presets that lie 30 times or more apart in cost.
_CORES_PER_GPU = 200
_HELD_OUT_SHARE, _MOST_HELD_OUT, _FEWEST_TO_SPLIT = 0.05, 1000, 100
_MOST_PER_CAPTION = 4  # Images, in a collection.
_LORA_RATE = 10  # Adapters start at zero and are few, so they take larger steps than whole weights do.
# These cannot change once anything has been trained or embedded. Each stage adds its own `fixes`.
_FIXED_FROM_THE_START = (
    *(
        "preset",
        "seed",
        "init_from",
        "prior_from",
        "lora",
        "tuning",
        "distill",
        "clip.pretrained",
        "clip.model",
    ),
    *("data.held_out", "data.max_samples", "data.embeddings", "data.fit", "data.rules"),
)
# What `defaults` must be told again, to plan as it did at first.
_FIRST_CHOICES = ("preset", "data.embeddings", "data.max_samples", "clip.pretrained")


class Hardware(NamedTuple):
    processes: int
    gpus: int
    cores: int  # Of this machine.
    neighbours: int = 1  # The number of processes on this machine.
    memory: float = math.inf  # The bytes of one process's device.

    @classmethod
    def of(cls, runtime: Runtime) -> "Hardware":
        processes = runtime.num_processes
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        # A laptop's GPU is nearer to its cores than to the cards that the larger presets are for.
        gpus = 0 if runtime.device.type in ("cpu", "mps") else processes
        return cls(processes, gpus, cores, launcher.neighbours(), device_memory(runtime.device))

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
    return "small" if core_hours >= 24 else TINY


def defaults(request: Request, source: Source, hardware: Hardware, inheritance: Inheritance) -> Settings:
    """A preset, fitted to the data, the hardware and the models that are fine-tuned."""
    source = request.data_section().used_part(source)
    automatic = choose_preset(hardware.gpus, hardware.cores, _minutes(request), source.count)
    situation = inheritance.situation(request, source)
    name = request.get("preset") or inheritance.preset(situation, automatic)
    as_at_first = _resumes_the_first_release(request, name)
    from_nothing = _is_from_nothing(request, situation) and not as_at_first
    if name == TINY and from_nothing and not request.get("preset") and _is_collection(source):
        name = COLLECTION
    if request.image_size and (name == NO_PRESET or not source.has_images):
        raise ConfigError("--image-size shapes only a preset's decoder. Leave it out.")
    if name in TUNING_PRESETS and not situation.origin:
        raise ConfigError(f"The {name} preset has no models of its own. Add --from MODEL.")
    preset = load_preset(name, from_nothing=from_nothing, with_adamw=as_at_first or _asks_for_adamw(request))
    if name == NO_PRESET:
        preset |= {part: {"model": model} for part, model in situation.origin.items() if request.get(part)}
        stored = source.has_image_embed
    else:
        situation.fresh = load_preset(automatic if name in TUNING_PRESETS else name)
        if situation.origin and not situation.adapts:
            preset["drawing"] = inheritance.drawing.model_dump(mode="json")
        if inheritance.is_large:  # Also when it only grows, the whole model is evaluated.
            preset["evaluation"] = load_preset(FINETUNE_LARGE)["evaluation"]
        _fit_preset(preset, request, situation)
        stored = situation.uses_stored_embeddings
    for part in inheritance.tuned if name in (FINETUNE, DISTILL) and not request.get("lora") else ():
        for training in trainings({part: preset[part]}):
            training["lr"] = float(f"{training['lr'] * inheritance.rate_factor(part):.2g}")
    if inheritance.takes_prompts(situation):
        preset.setdefault("tuning", None if name == NO_PRESET else {})
    elif request.get("tuning") in (None, {"preserve": False}):
        preset.pop("tuning", None)
    else:
        raise ConfigError(
            "--preserve and the tuning options need a model in --from that has a CLIP, a prior and a "
            "decoder, and keeps its size. Leave them out."
        )

    count = source.count
    held_out = min(int(count * _HELD_OUT_SHARE), _MOST_HELD_OUT) if count >= _FEWEST_TO_SPLIT else 0
    embeddings = "stored" if stored else "once"
    preset["data"] = {"embeddings": embeddings, "held_out": held_out, "workers": hardware.workers}
    preset["drawing"] = preset.get("drawing", {}) | {"fit": request.data_section().fit}
    # A batch that is larger than the data would only repeat it. The tiny preset's would leave a GPU idle.
    most = max((count - held_out) // hardware.processes, 2)
    factor = 4 if hardware.gpus and name in (TINY, COLLECTION) else 1
    for training in trainings(preset):
        training["batch_size"] = min(training.get("batch_size", Training().batch_size) * factor, most)
    return preset


def _is_from_nothing(request: Request, situation: Situation) -> bool:
    """Options for the prior's network are for tiny's transformer, and a later command might bring some."""
    is_whole = request.command == "run" and situation.trains_clip and not (situation.origin or situation.vae)
    return is_whole and not request.get("prior.model.net")


def _resumes_the_first_release(request: Request, preset: str) -> bool:
    """A new folder plans anew, and must then choose the networks and optimizers that its copies hold."""
    place = request.get("checkpoints.load_from")
    if not (isinstance(place, str) and has_variants(preset)):
        return False
    return first_format(place, (CLIP, PRIOR, *map(unet_stage, (1, 2)))) == 1


def _asks_for_adamw(request: Request) -> bool:
    options = merged({}, *request.options)
    sections = trainings({part: options.get(part) for part in (CLIP, PRIOR, DECODER)})
    of_one_unet = [each for section in sections for each in section.values()]  # As `decoder.train.2` is.
    return any(lookup(each, "optimizer") == "adamw" for each in (*sections, *of_one_unet))


def _is_collection(source: Source) -> bool:
    """Whether there is about a caption per image, so that a run must remember each image."""
    captions = captions_in(source)
    return len(captions) <= _MOST_PER_CAPTION * len(set(captions))


def _fit_preset(preset: Settings, request: Request, situation: Situation) -> None:
    tunes, origin = preset["preset"] in TUNING_PRESETS, situation.origin
    for section in SPECS.keys() - origin.keys() if tunes else ():
        preset[section] = merged(situation.fresh.get(section, {}), preset.get(section, {}))
    if request.get("lora") and preset["preset"] == ADAPT:  # The side network is new, and keeps its rate.
        preset[DECODER]["model"]["unets"][0]["side"]["base_lr_scale"] *= _LORA_RATE
    # A preset without models may still change some options of those that it trains.
    changes = {part: each for part in origin if tunes and (each := lookup(preset, f"{part}.model"))}
    situation.origin = merged(origin, changes)
    # The last stage comes first, because an earlier one may exist only to serve it.
    for section, spec in reversed(SPECS.items()):
        spec.fit_preset(preset, situation)
        if tunes and section in origin and request.get("lora") and not situation.adapts:
            for training in trainings({section: preset[section]}):
                training["lr"] = training.get("lr", Training().lr) * _LORA_RATE
        if not preset[section] and (request.get(f"{section}.train") or request.get(f"{section}.model")):
            raise ConfigError(f"There are options for a {section} that this run does not train. {spec.needs}")


def _minutes(request: Request) -> float | None:
    """A value that is not a number is refused later, with the other wrong values."""
    try:
        return float(request.get("minutes"))
    except (TypeError, ValueError):
        return None


def new_config(request: Request, source: Source, hardware: Hardware) -> tuple[RunConfig, Models]:
    """The config, and the models that `--from` and `--clip` bring."""
    inheritance = inherit(request)
    check_origin(request, inheritance)
    models = inheritance.models
    if CLIP in models and not request.get("clip.pretrained"):
        request = request.over({CLIP: {"pretrained": request.get("prior_from") or request.get("init_from")}})
    base = defaults(request, source, hardware, inheritance)
    config = fitted(request.laid_on(base), source, models.get(CLIP), request.classes)
    return with_students(config, request, inheritance), models


def fitted(config: RunConfig, source: Source, clip: Clip | None, classes: Sequence[type] = ()) -> RunConfig:
    """`config` with the widths of its models' inputs, and without a held-out share that rounds to no sample.

    `clip` is the pretrained CLIP, if the run has one.
    """
    widths = _widths(config, source, clip)
    sections: dict[str, Any] = {}
    if not config.data.held_out_count(source):
        sections["data"] = config.data.replace(held_out=0)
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


def resumed_config(
    folder: RunFolder, request: Request, source: Source, hardware: Hardware
) -> tuple[RunConfig, Models]:
    """The config, and an autoencoder if `--vae` brings one only now."""
    old, specs = folder.config.model_dump(mode="json"), folder.config.specs
    # The sections that the request adds, or gives a new image size, come from the preset again.
    renewed = [name for name in SPECS if name not in specs and (request.command == name or request.get(name))]
    sizes = {name: spec.image_size for name, spec in specs.items() if hasattr(spec, "image_size")}
    if resized := request.image_size not in (None, *sizes.values()):
        _check_change(folder, "--image-size", next(iter(sizes.values()), None), request.image_size)
        renewed += sizes
    if request.get(VAE) not in (None, lookup(old, VAE)):
        _check_change(folder, VAE, lookup(old, VAE), request.get(VAE))
        renewed += [*sizes, VAE.partition(".")[0]]
    preset, models = {}, {}
    if renewed or resized:
        if old["init_from"]:
            raise ConfigError("A run that fine-tunes keeps the models and the image size that it began with.")
        first_choices = from_paths({path: lookup(old, path) for path in _FIRST_CHOICES})
        again = replace(request, options=(*request.options, first_choices))
        models = autoencoder_of(again.over(from_paths({VAE: lookup(old, VAE)})))
        preset = defaults(again, source, hardware, Inheritance(models))
    config = request.laid_on(old | {name: preset.get(name) for name in renewed})
    # A folder that has since been deleted looks like a Hub id.
    same = [path for path in MODEL_NAMES if old[path] and as_url(getattr(config, path) or "") == old[path]]
    config = config.replace(**{path: old[path] for path in same})

    clip = request.clip
    if clip is None and lookup(old, "clip.pretrained"):
        clip = _copied_clip(folder, request.classes)
    config = fitted(config, source, clip, request.classes)
    # An older release may have left a width unstated, and filling it in is no change.
    before = fitted(folder.config, source, clip, request.classes)
    for change in differences(before.model_dump(mode="json"), config.model_dump(mode="json")):
        _check_change(folder, *change)
    return config, models


def _copied_clip(folder: RunFolder, classes: Sequence[type]) -> Clip:
    if not holds(folder.path, CLIP):
        origin = getattr(folder.config, CLIP).pretrained
        raise CheckpointError(
            f"{folder.clip} is lost. It came from {origin}, and has no checkpoint to rebuild it from. "
            "Restore it, or copy that folder from a new run with the same options."
        )
    return load_clip(folder.clip, classes=classes)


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
