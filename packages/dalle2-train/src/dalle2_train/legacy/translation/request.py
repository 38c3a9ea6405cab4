"""A config file and the command line together, as one request for a run."""

import os
import shlex
import tempfile
import warnings
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

from dalle2_clip_adapters import load_clip
from dalle2_data.files.names import is_pipe
from dalle2_unet.config.decoder import per_unet
from diffusion_core.errors import ConfigError

from ...engine.checkpoints import remote
from ...engine.checkpoints.file import SUFFIX
from ...engine.runtime import half_precision
from ...layout import CLIP, DECODER, PRIOR
from ...stages.spec import Settings
from ...workflow.config import NO_PRESET, merged
from ...workflow.request import Loaders, Models, Request
from ..configs.models import ClipSection, DecoderSection, PriorSection
from ..configs.notices import no_effect, notice
from ..configs.training import TrainDecoderConfig, TrainDiffusionPriorConfig
from ..importing.checkpoint import import_checkpoint
from .sections import decoder_settings, file_to_load, prior_settings, shard_pattern, tracker_settings

_RESUMES = "the same command again always resumes, and goes on in the same W&B run"
_KEEPS_BOTH = "the latest and the best checkpoint are always kept"
_REMEMBERS = "a run's folder remembers how far it is"
_ALL_USED = "every parameter gets a gradient here, which needs no option"
_OWN_RESIZING = "images are cut straight to each Unet's size, with antialiasing"
_ANY = object()

# A key's path: the value that describes what we do anyway, and what that is.
_REASONS: dict[str, tuple[Any, str]] = {
    "data.shuffle_train": (True, "training always reads in a new seeded order each epoch"),
    "data.resample_train": (False, "each sample is read once per epoch, and the epochs follow without a gap"),
    "data.preprocessing.ToTensor": (True, "images always become tensors"),
    "data.preprocessing.RandomResizedCrop.size": (_ANY, _OWN_RESIZING),
    "data.preprocessing.RandomResizedCrop.interpolation": (_ANY, _OWN_RESIZING),
    "data.preprocessing.RandomResizedCrop.antialias": (True, _OWN_RESIZING),
    "train.find_unused_parameters": (_ANY, _ALL_USED),
    "train.static_graph": (_ANY, _ALL_USED),
    "train.save_immediately": (False, "to try saving, run with --steps 1; Ctrl-C saves too"),
    "train.best_validation_loss": (1e9, _REMEMBERS),
    "train.current_epoch": (0, _REMEMBERS),
    "train.num_samples_seen": (0, _REMEMBERS),
    "tracker.overwrite_data_path": (False, "nothing is ever wiped; to start anew, delete the folder"),
    "tracker.log.resume": (True, _RESUMES),
    "tracker.log.wandb_resume": (True, _RESUMES),
    "tracker.log.auto_resume": (True, _RESUMES),
    "tracker.log.verbose": (True, "progress always shows, unless log_type is dummy"),
    "tracker.load.resume": (
        _ANY,
        "our checkpoints always resume, and dalle2-pytorch's give only their weights",
    ),
    "tracker.save.save_latest": (True, _KEEPS_BOTH),
    "tracker.save.save_best": (True, _KEEPS_BOTH),
    "tracker.save.save_meta_to": (None, "the config and the metrics are in the run's folder"),
    "tracker.save.save_type": (
        "checkpoint",
        "checkpoints are whole; `dalle2-train export` writes the model alone",
    ),
    "tracker.save.token_path": (None, "set HF_TOKEN_PATH to that file, or run `hf auth login`"),
}


def translate_file(path: Path, request: Request) -> tuple[Request, Path, list[str]]:
    """The command line's `request` on top of the file's, the run's folder, and the notices for the user."""
    if request.get("preset"):
        raise ConfigError("--config_file describes the whole run, so no preset applies. Leave out --preset.")
    kind = TrainDecoderConfig if request.command == "decoder" else TrainDiffusionPriorConfig
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        config = kind.from_json_path(path)
        _name_keys_without_effect(config.model_dump(exclude_unset=True))
        request = _translated(config, request)
    notices = list(dict.fromkeys(str(warning.message) for warning in caught))
    return request, Path(config.tracker.data_path).expanduser(), notices


def _name_keys_without_effect(value: Any, path: str = "") -> None:
    if isinstance(value, dict):
        for key, inner in value.items():
            _name_keys_without_effect(inner, f"{path}.{key}" if path else key)
    elif isinstance(value, tuple):
        for inner in value:
            _name_keys_without_effect(inner, path)
    elif path in _REASONS and value != _REASONS[path][0]:
        no_effect(path, _REASONS[path][1])


def _translated(config: TrainDecoderConfig | TrainDiffusionPriorConfig, request: Request) -> Request:
    if isinstance(config, TrainDecoderConfig):
        section: DecoderSection | PriorSection = config.decoder
        processes = int(os.environ.get("WORLD_SIZE", "1"))
        settings = decoder_settings(config, bool(section.clip or request.get("clip.pretrained")), processes)
        request = replace(
            request,
            data=request.data or _no_command(shard_pattern(config.data)),
            unets=request.unets or _unets(config),
            device=request.device or _device(config, processes),
        )
    else:
        section, settings = config.prior, prior_settings(config)
        request = replace(request, data=request.data or _no_command(config.data.image_url))
    device = torch.device("cuda" if torch.cuda.is_available() and request.device != "cpu" else "cpu")
    settings |= {"preset": NO_PRESET, "precision": half_precision(device) if config.train.amp else "fp32"}
    start, loaders = _starting_point(section, file_to_load(config.tracker), settings["seed"])
    name = str(request.get("clip.pretrained") or "")
    if name and request.clip is None and (meant := (section.clip or ClipSection()).reading(name)) != name:
        loaders = {**loaders, name: lambda: {CLIP: load_clip(meant)}}
    return replace(request, loaders=loaders).over(merged(settings, tracker_settings(config.tracker), start))


def _no_command(data: str) -> str:
    """Configs are shared along with their models, so a command in one may come from a stranger."""
    if is_pipe(data):
        raise ConfigError(
            "The config reads its data through a command, which runs only when you type it. "
            f"If you trust it, add it to the command line as DATA: {shlex.quote(data)}"
        )
    return data


def _unets(config: TrainDecoderConfig) -> tuple[int, ...]:
    if config.train.unet_training_mask is None:
        return ()
    mask = per_unet("train.unet_training_mask", config.train.unet_training_mask, len(config.decoder.unets))
    if not any(mask):
        raise ConfigError("train.unet_training_mask leaves no Unet to train. Set one entry to true.")
    return tuple(number for number, trained in enumerate(mask, start=1) if trained)


def _device(config: TrainDecoderConfig, processes: int) -> str | None:
    if "device" not in config.train.model_fields_set:
        return None
    if config.train.device.startswith("cuda") and not torch.cuda.is_available():
        no_effect("train.device", "this machine has no CUDA GPU")
        return None
    if config.train.device.startswith("cuda:") and processes > 1:
        notice("train.device names one GPU, but each process takes its own.")
        return "cuda"
    return config.train.device


def _starting_point(
    section: DecoderSection | PriorSection, file: str | None, seed: int
) -> tuple[Settings, Loaders]:
    """`file` is a checkpoint to load, ours or the predecessor's. The loaders run only for a new run."""
    part = PRIOR if isinstance(section, PriorSection) else DECODER
    foreign = file if file and not file.partition("?")[0].endswith(SUFFIX) else None
    settings: Settings = {}
    loaders = {}

    @cache
    def imported() -> Models:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:  # Windows keeps open files.
            model = import_checkpoint(remote.download(str(foreign), Path(scratch)), section)
        return {part: model, CLIP: model.clip} if model.clip else {part: model}

    def created_clip() -> Models:
        if section.clip is None or (foreign and CLIP in imported()):
            return {}
        torch.manual_seed(seed)
        return {CLIP: section.clip.create()}

    if foreign:
        notice(f"Training starts from the weights in {file}; its optimizer and step count stay behind.")
        # The import gives the model's config too, with the arithmetic of the version that wrote the file.
        settings["init_from"] = foreign
        loaders[foreign] = lambda: dict(imported())
    else:
        settings[part] = {"model": section.translated().model_dump(mode="json", exclude_unset=True)}
    if file and not foreign:
        # For PLACE/STAGE/latest, load from PLACE, so that each Unet resumes from its own copy.
        is_a_copy = file.endswith(f"/latest{SUFFIX}")
        settings["checkpoints"] = {"load_from": file.rsplit("/", 2)[0] if is_a_copy else file}
    if clip := section.clip:
        name = f"{clip.make}: {clip.model}" if clip.is_pretrained else clip.make
        settings["clip"] = {"pretrained": name}
        loaders[name] = created_clip
        if not (clip.is_pretrained or foreign):
            notice(
                f"The {name} has random weights, so its embeddings mean little. Give --clip a trained one."
            )
    return settings, loaders
