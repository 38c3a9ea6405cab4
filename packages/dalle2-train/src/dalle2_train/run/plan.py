"""From a preset, the data, the device and the user's options to one resolved `RunConfig`."""

import os
import re
import statistics
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from diffusion_core.errors import ConfigError, InputError
from diffusion_core.files import read_json

from .config import RunConfig
from .folder import RunFolder
from .presets import cascade_sizes, choose_preset, load_preset, with_sizes
from .settings import Settings, differences, lookup, merged

if TYPE_CHECKING:
    from dalle2_data import Source

_HELD_OUT_SHARE, _MOST_HELD_OUT, _FEWEST_TO_SPLIT = 0.05, 1000, 100
_SIZE_STEP = 16

# Each stage, once begun, fixes the options that match. All others may change from one command to the next.
_FIXED_BY = {
    ".*": r"preset|seed|init_from|data\.(held_out|embeddings)|clip(\.pretrained|\.model.*)?",
    "prior": r"prior(\.model.*)?",
    r"vqgan|unet\d+": r"vqgan(\.unets.*|\.model.*)?",
    r"unet\d+": r"decoder(\.model.*)?",
}


@dataclass(frozen=True)
class Request:
    """What the user asked for."""

    command: str  # run, or one stage: clip, prior, vqgan or decoder.
    options: tuple[Settings, ...] = ()  # Each lies on top of those before it.
    image_size: int | None = None
    unets: tuple[int, ...] = ()  # Of the decoder, only these.

    def get(self, path: str) -> Any:
        return next((v for layer in self.options[::-1] if (v := lookup(layer, path)) is not None), None)

    def covers(self, stage: str) -> bool:
        if stage.startswith("unet"):
            wanted = not self.unets or int(stage.removeprefix("unet")) in self.unets
            return wanted and self.command in ("run", "decoder")
        return self.command in ("run", stage)


@dataclass(frozen=True)
class Hardware:
    processes: int
    gpus: int
    cores: int = os.cpu_count() or 1


@dataclass(frozen=True)
class Widths:
    """Of the embeddings and of the token encodings, where there are any."""

    embed: int | None = None
    encodings: int | None = None


def resumed_config(folder: RunFolder, request: Request) -> RunConfig:
    """The folder's own config with the user's options on top, so that a newer preset changes nothing."""
    old = folder.config.model_dump(mode="json")
    base = old
    if request.command == "vqgan" and not old["vqgan"] and old["decoder"]:
        base = old | {"vqgan": _vqgan(load_preset(old["preset"]), old["decoder"], request)}
    config = RunConfig.model_validate(_overridden(base, request))
    changes = list(differences(old, config.model_dump(mode="json")))
    size = old["decoder"] and old["decoder"]["model"]["image_sizes"][-1]
    if request.image_size not in (None, size):
        changes.append(("preset", f"of image size {size}", f"of image size {request.image_size}"))
    for stages, fixed in _FIXED_BY.items():
        if any(re.fullmatch(stages, stage) for stage in folder.begun):
            for path, was, now in changes:
                if re.fullmatch(fixed, path):
                    raise ConfigError(
                        f"{folder.path} was begun with {path} {was!s:.60}, and cannot go on with {now!s:.60}. "
                        "Leave that option as it was, or give a new --out."
                    )
    return config


def new_config(request: Request, source: "Source", hardware: Hardware, widths: Widths) -> RunConfig:
    """`widths` are those of a pretrained CLIP, or else of the embeddings that come with the data."""
    origin = request.get("init_from")
    automatic = choose_preset(hardware.gpus, hardware.cores, request.get("minutes"), source.count)
    preset = load_preset(request.get("preset") or ("finetune" if origin else automatic))
    if origin:
        preset = _with_models_of(RunFolder(origin), preset, request)
    elif "model" not in preset["decoder"]:
        raise ConfigError(f"The {preset['preset']} preset has no models of its own. Add --from RUN.")
    elif source.has_images:
        preset["decoder"] = with_sizes(preset["decoder"], _sizes(preset, request, source))
    settings = _fitted_to_device(_fitted_to_data(preset, request, source), source, hardware)
    settings = _overridden(settings, request)
    if clip := lookup(settings, "clip.model"):
        widths = Widths(clip.get("dim_latent"), clip.get("dim_text"))
    return RunConfig.model_validate(_with_widths(settings, widths))


def _overridden(settings: Settings, request: Request) -> Settings:
    for layer in request.options:
        # Either limit replaces the other.
        limit = {"minutes": None, "steps": None} if {"minutes", "steps"} & layer.keys() else {}
        settings = merged(settings, limit, layer)
    return settings


def _sizes(preset: Settings, request: Request, source: "Source") -> list[Any]:
    if sizes := request.get("decoder.model.image_sizes"):
        if request.image_size or not isinstance(sizes, list):
            raise ConfigError("Give either --image-size, or a list in decoder.model.image_sizes.")
        return sizes
    own = preset["decoder"]["model"]["image_sizes"]
    # Drawing larger than the data would only learn its blur.
    side = statistics.median(min(size) for size in source.survey(64).sizes)
    fitting = min(own[-1], -int(-side // _SIZE_STEP) * _SIZE_STEP)
    return cascade_sizes(own[0], request.image_size or fitting)


def _with_models_of(origin: RunFolder, preset: Settings, request: Request) -> Settings:
    """The preset's ways of training, for the models of another run."""
    if request.image_size:
        raise ConfigError("--image-size cannot change a model that is fine-tuned. Leave it out.")
    settings = dict(preset)
    for name in ("prior", "decoder"):
        file = origin.path / name / "config.json"
        settings[name] = preset[name] | {"model": read_json(file)["config"]} if file.exists() else None
    if decoder := settings["decoder"]:
        decoder["train"] = decoder["train"][:1] * len(decoder["model"]["unets"])
    elif not settings["prior"]:
        raise InputError(f"{origin.path} holds no trained prior or decoder. Give --from a finished run.")
    if (origin.path / "pipeline.json").exists():
        settings["drawing"] = read_json(origin.path / "pipeline.json")["config"]
    return settings


def _fitted_to_data(preset: Settings, request: Request, source: "Source") -> Settings:
    """Leave out the parts that the data cannot train."""
    pretrained, fresh = request.get("clip.pretrained"), not request.get("init_from")
    can_train_clip = fresh and not pretrained and source.has_images and source.has_captions
    own_clip = can_train_clip and (not source.has_image_embed or request.command in ("run", "clip"))
    stored = source.has_image_embed and not own_clip
    has_clip = own_clip or pretrained
    has_text = (source.has_captions and has_clip) or (source.has_text_embed and stored)

    settings = preset | {
        "data": {"embeddings": "stored" if stored else "once"},
        "clip": preset["clip"] if own_clip else {} if pretrained else None,
        "prior": preset["prior"] if has_text else None,
        "decoder": preset["decoder"] if source.has_images else None,
        "vqgan": None,
    }
    if settings["decoder"] and (request.command == "vqgan" or request.get("vqgan")):
        settings["vqgan"] = _vqgan(preset, settings["decoder"], request)
    if fresh and not has_clip:
        settings = merged(settings, {"prior": {"model": {"net": {"max_text_len": 0}}}} if has_text else {})
    if fresh and settings["decoder"] and not (has_clip and source.has_captions):
        plain = {"cond_on_text_encodings": False}
        model = {"unets": plain, "unconditional": not (has_clip or stored)}
        settings = merged(settings, {"decoder": {"model": model}})
        if model["unconditional"]:
            settings = merged(settings, {"decoder": {"model": {"standardize_embeds": False}}}) | {
                "drawing": {}
            }
    return settings


def _vqgan(preset: Settings, decoder: Settings, request: Request) -> Settings:
    """The preset's autoencoder, trained at the size of the first Unet that uses it."""
    if "vqgan" not in preset:
        raise ConfigError(f"The {preset['preset']} preset trains no VQGAN. Leave that option out.")
    sizes, numbers = decoder["model"]["image_sizes"], request.get("vqgan.unets")
    size = next(
        (size for n, size in enumerate(sizes, 1) if isinstance(numbers, list) and n in numbers), sizes[0]
    )
    return merged(preset["vqgan"], {"model": {"image_size": min(size) if isinstance(size, list) else size}})


def _fitted_to_device(settings: Settings, source: "Source", hardware: Hardware) -> Settings:
    held_out = (
        min(int(source.count * _HELD_OUT_SHARE), _MOST_HELD_OUT) if source.count >= _FEWEST_TO_SPLIT else 0
    )
    workers = min(8, hardware.cores // hardware.processes) if hardware.gpus else 0
    settings = merged(settings, {"data": {"held_out": held_out, "workers": workers}})
    # A batch beyond the data would only repeat it. A GPU takes a CPU's batch four times over in the same time.
    most = max((source.count - held_out) // hardware.processes, 2)
    factor = 4 if hardware.gpus and settings["preset"] == "tiny" else 1
    stages = [lookup(settings, f"{name}.train") for name in ("clip", "prior", "vqgan")]
    for stage in filter(None, stages + (lookup(settings, "decoder.train") or [])):
        stage["batch_size"] = min(stage["batch_size"] * factor, most)
    return settings


def _with_widths(settings: Settings, widths: Widths) -> Settings:
    if isinstance(net := lookup(settings, "prior.model.net"), dict):
        net.setdefault("image_embed_dim", widths.embed)
        if net.get("max_text_len") != 0:
            net.setdefault("text_encodings_dim", widths.encodings)
    unets = lookup(settings, "decoder.model.unets")
    for unet in unets if isinstance(unets, list) else ():
        if isinstance(unet, dict):
            unet.setdefault("image_embed_dim", widths.embed)
            if unet.get("cond_on_text_encodings"):
                unet.setdefault("text_embed_dim", widths.encodings)
    return settings
