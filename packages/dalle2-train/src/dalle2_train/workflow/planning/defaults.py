"""A preset, fitted to the data and the device: the settings that the user's options then lie on."""

import math
import statistics
from typing import Any

from dalle2_data import Source
from dalle2_data.stats import take_survey
from diffusion_core.errors import ConfigError

from ..data import used_part
from .checks import LACKS
from .hardware import Hardware
from .presets import NO_PRESET, cascade_sizes, choose_preset, load_preset, short_side, with_sizes
from .request import Request
from .settings import Settings, from_paths, merged, trainings

_HELD_OUT_SHARE, _MOST_HELD_OUT, _FEWEST_TO_SPLIT = 0.05, 1000, 100
_SIZE_STEP = 16


def defaults(request: Request, source: Source, hardware: Hardware, origin: Settings) -> Settings:
    """`origin` has the `prior.model` and `decoder.model` that are fine-tuned, and their `drawing`."""
    source = used_part(source, request.data_section())
    automatic = choose_preset(hardware.gpus, hardware.cores, _minutes(request), source.count)
    preset = load_preset(request.get("preset") or ("finetune" if origin else automatic))
    if request.image_size and (origin or preset["preset"] == NO_PRESET or not source.has_images):
        raise ConfigError("--image-size shapes only a preset's new decoder. Leave it out.")
    if preset["preset"] == NO_PRESET:
        preset |= {
            name: origin[name] for name in ("prior", "decoder") if name in origin and request.get(name)
        }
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


def _sizes(preset: Settings, request: Request, source: Source) -> list[Any]:
    if sizes := request.get("decoder.model.image_sizes"):
        if request.image_size or not isinstance(sizes, list):
            raise ConfigError("Give either --image-size, or a list in decoder.model.image_sizes.")
        return sizes
    own = preset["decoder"]["model"]["image_sizes"]
    if request.image_size:
        return cascade_sizes(own[0], request.image_size)
    # Drawing larger than the data would only learn its blur.
    side = statistics.median([min(size) for size in take_survey(source, 64).sizes] or own)
    return cascade_sizes(own[0], min(own[-1], math.ceil(side / _SIZE_STEP) * _SIZE_STEP))


def _with_models_of(origin: Settings, preset: Settings) -> Settings:
    """The preset's ways of training, for the models of another run."""
    settings = preset | {"drawing": origin["drawing"]}
    for name in ("prior", "decoder"):
        settings[name] = preset[name] | origin[name] if name in origin else None
    if decoder := settings["decoder"]:
        decoder["train"] = [dict(decoder["train"][0]) for _ in decoder["model"]["unets"]]
    return settings


def _fitted_to_data(preset: Settings, request: Request, source: Source) -> Settings:
    """Leave out the parts that the data cannot train, and the conditions that it cannot give."""
    own_clip = _trains_clip(request, source)
    has_clip = own_clip or bool(request.get("clip.pretrained"))
    stored = source.has_image_embed and not own_clip
    has_tokens = source.has_captions and has_clip
    has_text = has_tokens or (source.has_text_embed and stored)

    settings = merged(preset, {"data": {"embeddings": "stored" if stored else "once"}})
    if not own_clip:
        settings["clip"] = {} if has_clip else None
    if not has_text:
        settings["prior"] = None
    if not source.has_images:
        settings["decoder"] = None
    settings["vqgan"] = _vqgan(preset, request) if settings["decoder"] and request.wants_vqgan else None
    for name in ("clip", "prior", "vqgan", "decoder"):
        if not settings[name] and (request.get(f"{name}.train") or request.get(f"{name}.model")):
            raise ConfigError(f"There are options for a {name} that this run does not train. {LACKS[name]}")
    if request.get("init_from"):
        return settings

    changes: Settings = {}
    if settings["prior"] and not has_tokens:
        changes["prior.model.net.max_text_len"] = 0
    if settings["decoder"] and not has_text:
        changes["decoder.model.unets.cond_on_text_encodings"] = False
    if settings["decoder"] and not (has_clip or stored):
        changes |= {"decoder.model.unconditional": True, "decoder.model.standardize_embeds": False}
        settings["drawing"] = {}
    return merged(settings, from_paths(changes))


def _trains_clip(request: Request, source: Source) -> bool:
    if request.get("init_from") or request.get("clip.pretrained"):
        return False
    if not (source.has_images and source.has_captions):
        return False
    if not source.has_image_embed:
        return True
    # Prompts need a CLIP, so `run` trains one even for data that brings embeddings.
    wanted = request.get("data.embeddings")
    return wanted != "stored" if wanted else request.command in ("run", "clip")


def _vqgan(preset: Settings, request: Request) -> Settings:
    """The preset's autoencoder, trained at the size of the first Unet that uses it."""
    if "vqgan" not in preset or request.get("init_from"):
        raise ConfigError("A decoder that is fine-tuned cannot be given a new VQGAN. Leave out --from.")
    sizes, numbers = preset["decoder"]["model"]["image_sizes"], request.get("vqgan.unets")
    if isinstance(numbers, list):
        sizes = [size for number, size in enumerate(sizes, start=1) if number in numbers] or sizes
    return merged(preset["vqgan"], {"model": {"image_size": short_side(sizes[0])}})


def _fitted_to_device(settings: Settings, source: Source, hardware: Hardware) -> Settings:
    count = source.count
    held_out = min(int(count * _HELD_OUT_SHARE), _MOST_HELD_OUT) if count >= _FEWEST_TO_SPLIT else 0
    settings = merged(settings, {"data": {"held_out": held_out, "workers": hardware.workers}})
    # A batch beyond the data would only repeat it. The smallest preset's would leave a GPU idle.
    most = max((count - held_out) // hardware.processes, 2)
    factor = 4 if hardware.gpus and settings["preset"] == "tiny" else 1
    for training in trainings(settings):
        training["batch_size"] = min(training["batch_size"] * factor, most)
    return settings
