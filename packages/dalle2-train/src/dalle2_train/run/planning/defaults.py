"""A preset, fitted to the data and the device: the settings that the user's options then lie on."""

import statistics
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from diffusion_core.errors import ConfigError

from ..presets import NO_PRESET, cascade_sizes, choose_preset, load_preset, with_sizes
from .request import Request, trainings
from .settings import Settings, merged

if TYPE_CHECKING:
    from dalle2_data import Source

LACKS = {
    "clip": "A CLIP trains on pictures with captions, and not with --clip or --from.",
    "prior": "The prior needs stored text embeddings, or captions and a CLIP (--clip).",
    "vqgan": "A VQGAN needs pictures.",
    "decoder": "The decoder needs pictures.",
    "run": "Give pictures; or embeddings with text embeddings, or with captions and --clip.",
}

_HELD_OUT_SHARE, _MOST_HELD_OUT, _FEWEST_TO_SPLIT = 0.05, 1000, 100
_SIZE_STEP = 16
_MOST_WORKERS = 8


class Hardware(NamedTuple):
    processes: int
    gpus: int
    cores: int  # Of this machine,
    neighbours: int = 1  # which so many of the processes share.


def defaults(request: Request, source: "Source", hardware: Hardware, origin: Mapping[str, Any]) -> Settings:
    """`origin` has the configs of the `prior` and `decoder` that are fine-tuned, and their `drawing`."""
    automatic = choose_preset(hardware.gpus, hardware.cores, _minutes(request), source.count)
    preset = load_preset(request.get("preset") or ("finetune" if origin else automatic))
    if request.image_size and (origin or preset["preset"] == NO_PRESET or not source.has_images):
        raise ConfigError("--image-size shapes only a preset's new decoder. Leave it out.")
    if preset["preset"] == NO_PRESET:
        preset |= {name: {"model": origin[name]} for name in origin.keys() - {"drawing"} if request.get(name)}
        preset["data"] = {"embeddings": "stored" if source.has_image_embed else "once"}
        return _fitted_to_device(preset, source, hardware)
    if origin:
        preset = _with_models_of(origin, preset)
    elif "model" not in preset["decoder"]:
        raise ConfigError(f"The {preset['preset']} preset has no models of its own. Add --from RUN.")
    elif source.has_images:
        preset["decoder"] = with_sizes(preset["decoder"], _sizes(preset, request, source))
    return _fitted_to_device(_fitted_to_data(preset, request, source), source, hardware)


def _minutes(request: Request) -> float | None:
    """What is no number is refused later, with the other wrong values."""
    try:
        return float(request.get("minutes"))
    except (TypeError, ValueError):
        return None


def _sizes(preset: Settings, request: Request, source: "Source") -> list[Any]:
    if sizes := request.get("decoder.model.image_sizes"):
        if request.image_size or not isinstance(sizes, list):
            raise ConfigError("Give either --image-size, or a list in decoder.model.image_sizes.")
        return sizes
    own = preset["decoder"]["model"]["image_sizes"]
    # Drawing larger than the data would only learn its blur.
    side = statistics.median([min(size) for size in source.survey(64).sizes] or own)
    fitting = min(own[-1], -int(-side // _SIZE_STEP) * _SIZE_STEP)
    return cascade_sizes(own[0], request.image_size or fitting)


def _with_models_of(origin: Mapping[str, Any], preset: Settings) -> Settings:
    """The preset's ways of training, for the models of another run."""
    settings = preset | {"drawing": origin["drawing"]}
    for name in ("prior", "decoder"):
        settings[name] = preset[name] | {"model": origin[name]} if name in origin else None
    if decoder := settings["decoder"]:
        decoder["train"] = [dict(decoder["train"][0]) for _ in decoder["model"]["unets"]]
    return settings


def _fitted_to_data(preset: Settings, request: Request, source: "Source") -> Settings:
    """Leave out the parts that the data cannot train."""
    pretrained, fresh = request.get("clip.pretrained"), not request.get("init_from")
    can_train_clip = fresh and not pretrained and source.has_images and source.has_captions
    # Prompts need a CLIP, so `run` trains one even for data that brings embeddings.
    wanted = request.get("data.embeddings")
    wants_clip = wanted != "stored" if wanted else request.command in ("run", "clip")
    own_clip = can_train_clip and (wants_clip or not source.has_image_embed)
    stored = source.has_image_embed and not own_clip
    has_clip = own_clip or pretrained
    has_tokens = source.has_captions and has_clip
    has_text = has_tokens or (source.has_text_embed and stored)

    settings: Settings = preset | {
        "data": preset.get("data", {}) | {"embeddings": "stored" if stored else "once"},
        "clip": preset["clip"] if own_clip else {} if pretrained else None,
        "prior": preset["prior"] if has_text else None,
        "decoder": preset["decoder"] if source.has_images else None,
        "vqgan": None,
    }
    if settings["decoder"] and (request.command == "vqgan" or request.get("vqgan")):
        settings["vqgan"] = _vqgan(preset, request)
    for name in ("clip", "prior", "vqgan", "decoder"):
        if not settings[name] and (request.get(f"{name}.train") or request.get(f"{name}.model")):
            raise ConfigError(f"There are options for a {name} that this run does not train. {LACKS[name]}")
    if fresh and settings["prior"] and not has_tokens:
        settings = merged(settings, {"prior": {"model": {"net": {"max_text_len": 0}}}})
    if fresh and settings["decoder"] and not has_text:
        settings = merged(settings, {"decoder": {"model": {"unets": {"cond_on_text_encodings": False}}}})
        if not (has_clip or stored):
            unconditional = {"unconditional": True, "standardize_embeds": False}
            settings = merged(settings, {"decoder": {"model": unconditional}}) | {"drawing": {}}
    return settings


def _vqgan(preset: Settings, request: Request) -> Settings:
    """The preset's autoencoder, trained at the size of the first Unet that uses it."""
    if "vqgan" not in preset or request.get("init_from"):
        raise ConfigError("A decoder that is fine-tuned cannot be given a new VQGAN. Leave out --from.")
    sizes, numbers = preset["decoder"]["model"]["image_sizes"], request.get("vqgan.unets")
    used = [size for n, size in enumerate(sizes, 1) if isinstance(numbers, list) and n in numbers]
    size = (used or sizes)[0]
    return merged(preset["vqgan"], {"model": {"image_size": min(size) if isinstance(size, list) else size}})


def _fitted_to_device(settings: Settings, source: "Source", hardware: Hardware) -> Settings:
    count = source.count
    held_out = min(int(count * _HELD_OUT_SHARE), _MOST_HELD_OUT) if count >= _FEWEST_TO_SPLIT else 0
    workers = min(_MOST_WORKERS, hardware.cores // hardware.neighbours) if hardware.gpus else 0
    settings = merged(settings, {"data": {"held_out": held_out, "workers": workers}})
    # A batch beyond the data would only repeat it. The smallest preset's would leave a GPU idle.
    most = max((count - held_out) // hardware.processes, 2)
    factor = 4 if hardware.gpus and settings["preset"] == "tiny" else 1
    for training in trainings(settings):
        training["batch_size"] = min(training["batch_size"] * factor, most)
    return settings
