"""LoRA adapters as files: in the forms that peft and diffusers load, and put on a base to generate."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor, nn

from dalle2_clip_adapters import load_clip
from dalle2_prior import DiffusionPrior
from dalle2_unet import Decoder
from diffusion_core.errors import CheckpointError
from diffusion_core.files import PathLike, read_json, write_json
from diffusion_core.hub import Origin
from diffusion_core.lora import (
    DOWN,
    UP,
    adapters_of,
    exactly,
    is_adapter,
    merge_adapters,
    networks,
    ranks_of,
    unfitting,
)
from diffusion_core.model_folder import locate
from diffusion_core.pretrained import load_saved
from diffusion_core.weights import origins_of, read_tensors, uninitialized, write_tensors

from ..layout import CLIP, DECODER, PRIOR, holds, is_run, model_options, unet_stage
from .config import DALLE2Config, read_pipeline
from .parts import Models

LORA = "lora"  # The folder of an export that has one subfolder for each adapted network.
PEFT_CONFIG, PEFT_FILE = "adapter_config.json", "adapter_model.safetensors"
DIFFUSERS_FILE, _DIFFUSERS_CONFIG = "pytorch_lora_weights.safetensors", "lora_adapter_metadata"
_PEFT_PREFIX = "base_model.model."
# With any of these, the change of a weight is not the product of two matrices at one scale.
_UNSUPPORTED = ("use_dora", "alpha_pattern", "lora_bias", "fan_in_fan_out", "alora_invocation_tokens")


class Network(NamedTuple):
    name: str  # Such as "prior", "unet1" or "unet2-last_step".
    module: nn.Module
    base: Origin | None


def networks_in(models: Models) -> Iterator[Network]:
    """Each network that can have an adapter."""
    for model in filter(None, (models.prior, models.decoder)):
        for path, module in networks(model).items():
            steps = path.removesuffix(".module").split(".")  # After "net", or after "stages.N.unet".
            words = (
                [PRIOR, *steps[1:]] if model is models.prior else [unet_stage(int(steps[1]) + 1), *steps[3:]]
            )
            bases = (base for at, base in origins_of(model) if not at or f"{path}.".startswith(f"{at}."))
            yield Network("-".join(words), module, next(bases, None))


def write_adapters(folder: Path, models: Models) -> list[Network]:
    """Write the adapters in the forms of both libraries, and return the networks that have any."""
    adapted = [network for network in networks_in(models) if ranks_of(network.module)]
    for name, module, base in adapted:
        tensors, rank, place = adapters_of(module), ranks_of(module)[""], folder / LORA / name
        layers = sorted(key.removesuffix(DOWN) for key in tensors if key.endswith(DOWN))
        config = {"r": rank, "lora_alpha": rank, "target_modules": exactly(layers)}
        source = {"base_model_name_or_path": base.name, "revision": base.revision} if base else {}
        write_json(place / PEFT_CONFIG, {"peft_type": "LORA", **config, **source})
        write_tensors(place / PEFT_FILE, {_PEFT_PREFIX + k: v for k, v in tensors.items()}, {"format": "pt"})
        write_tensors(
            place / DIFFUSERS_FILE, tensors, {"format": "pt", _DIFFUSERS_CONFIG: json.dumps(config)}
        )
    return adapted


def apply_adapter(
    models: Models,
    defaults: DALLE2Config,
    adapter: PathLike,
    classes: Sequence[type] = (),
    skip_prior: bool = False,
) -> tuple[Models, DALLE2Config]:
    """The base `models` with an adapter merged in, and its defaults. The base's own weights are used up.

    `adapter` is the export of a LoRA run, or one network's adapter as peft or diffusers saves it.
    """
    place = Path(adapter) if Path(adapter).is_file() else locate(adapter)
    if (place / LORA).is_dir():
        models = _rebuilt_on(models, place, classes, skip_prior)
        return models, read_pipeline(place) if holds(place, DECODER) else defaults
    file = next((each for each in (place, place / PEFT_FILE, place / DIFFUSERS_FILE) if each.is_file()), None)
    if file is None:
        remedy = (
            "Give a run as the model itself, or export it first."
            if is_run(place)
            else f"Give the export of a LoRA run, or a folder with {PEFT_FILE} or {DIFFUSERS_FILE}."
        )
        raise CheckpointError(f"{adapter} holds no adapter. {remedy}")
    tensors = _read_adapter(file)
    fitting = {each.name: each.module for each in networks_in(models) if not unfitting(each.module, tensors)}
    if not fitting:
        raise CheckpointError(f"{adapter} fits no network of the model. Use the base that it was trained on.")
    if len(fitting) > 1 and file.parent.name not in fitting:
        raise CheckpointError(
            f"{adapter} fits {' and '.join(fitting)}. Put it in a folder that is named after the one meant."
        )
    merge_adapters(fitting.get(file.parent.name, next(iter(fitting.values()))), tensors, adapter)
    return models, defaults


def _rebuilt_on(base: Models, folder: Path, classes: Sequence[type], skip_prior: bool) -> Models:
    """The export's own models, which may have gained parts, with `base` in place of the one they name."""
    clip = base.clip
    if holds(folder, CLIP) and (clip is None or any((folder / CLIP).glob("learned_tokens.*"))):
        clip = load_clip(folder / CLIP, classes=classes)
    parts: dict[str, Any] = base._asdict() | {CLIP: clip}
    kinds: dict[str, Any] = {PRIOR: DiffusionPrior, DECODER: Decoder}
    for name, kind in kinds.items():
        if holds(folder, name) and not (skip_prior and name == PRIOR):
            config = kind.config_class.model_validate(model_options(folder, name))
            with torch.random.fork_rng(devices=[]), uninitialized():
                model = kind.from_config(config, clip=clip, classes=classes)
            load_saved(model, folder / name, merge=True, base=parts[name])
            parts[name] = model.eval()
    return Models(**parts)


def _read_adapter(file: Path) -> dict[str, Tensor]:
    """Its matrices under our names, scaled so that their product is the change of the weight."""
    tensors = read_tensors(file)
    if file.name == PEFT_FILE:
        config = read_json(file.with_name(PEFT_CONFIG))
    else:
        with safe_open(file, "pt") as opened:
            config = json.loads((opened.metadata() or {}).get(_DIFFUSERS_CONFIG, "{}"))
    for prefix in _PEFT_PREFIX, "unet.", "prior.":  # A pipeline of diffusers adds the name of the part.
        tensors = {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}
        config = {name.removeprefix(prefix): value for name, value in config.items()}
    odd = [option for option in _UNSUPPORTED if config.get(option)] + [
        n for n in tensors if not is_adapter(n)
    ]
    if odd or not tensors:
        raise CheckpointError(
            f"{file} has {odd[0] if odd else 'no tensors'}, so it is no plain LoRA in the form of peft or "
            "diffusers. Merge it into its base with the library that wrote it."
        )
    for name, up in tensors.items():
        if name.endswith(UP) and "lora_alpha" in config:
            rank = up.shape[1]
            tensors[name] = (
                up.float() * config["lora_alpha"] / (rank**0.5 if config.get("use_rslora") else rank)
            )
    return tensors
