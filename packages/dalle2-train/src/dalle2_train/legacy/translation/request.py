"""From a training config of the predecessor to a request for a run: options of our one `RunConfig`."""

import math
import os
import shlex
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from dalle2_data.files.names import is_pipe
from dalle2_unet.config.decoder import per_unet
from diffusion_core.errors import ConfigError

from ...checkpoints import remote
from ...checkpoints.record import SUFFIX
from ...run.planning.request import Models, Request
from ...run.planning.settings import Settings, merged
from ...run.presets import NO_PRESET
from ..configs.models import DecoderSection, PriorSection
from ..configs.training import Splits, TrainDecoderConfig, TrainDiffusionPriorConfig
from .notices import keys_without_effect, no_effect
from .shard_names import shard_pattern
from .tracker import file_to_load, tracker_settings

if TYPE_CHECKING:
    from dalle2_prior import DiffusionPrior
    from dalle2_unet import Decoder

_ENGINE_KEYS = {"lr", "wd", "max_grad_norm", "warmup_steps", "use_ema", "ema_beta"}
_ENGINE_KEYS |= {"ema_update_after_step", "ema_update_every"}
_METRICS = {"FID": "fid", "IS": "inception_score", "KID": "kid", "LPIPS": "lpips"}


class Translation(NamedTuple):
    request: Request
    out: Path
    notices: list[str]  # What cannot take effect as it is written, and why.


def translate_file(path: Path, request: Request) -> Translation:
    """`request` is what the command line says, and lies on top of the file."""
    if request.get("preset"):
        raise ConfigError("--config_file describes the whole run, so no preset applies. Leave out --preset.")
    kind = TrainDecoderConfig if request.command == "decoder" else TrainDiffusionPriorConfig
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        config = kind.from_json_path(path)
    notices = [str(warning.message) for warning in caught] + list(keys_without_effect(config))
    if isinstance(config, TrainDecoderConfig):
        section: DecoderSection | PriorSection = config.decoder
        settings = _decoder_settings(config, bool(request.get("clip.pretrained")), notices)
        request = replace(
            request,
            data=request.data or _no_command(shard_pattern(config.data, notices)),
            unets=request.unets or _unets(config),
            device=request.device or _device(config, notices),
        )
    else:
        section, settings = config.prior, _prior_settings(config)
        request = replace(request, data=request.data or _no_command(config.data.image_url))
    common = {
        "preset": NO_PRESET,
        "precision": _mixed_precision(request.device) if config.train.amp else "fp32",
        "data": {"held_out": _held_out(config.data.splits, notices)},
    }
    start, loaders = _start(
        config.kind, section, file_to_load(config.tracker, notices), settings["seed"], notices
    )
    settings = merged(settings, common, tracker_settings(config.tracker, notices), start)
    request = replace(request, options=(settings, *request.options), loaders=loaders)
    return Translation(request, Path(config.tracker.data_path).expanduser(), list(dict.fromkeys(notices)))


def _no_command(data: str) -> str:
    """Configs are passed around with the models that they trained."""
    if is_pipe(data):
        raise ConfigError(
            "The config reads its data through a command, which runs only when you type it. "
            f"If you trust it, add it to the command line as DATA: {shlex.quote(data)}"
        )
    return data


def _decoder_settings(config: TrainDecoderConfig, other_clip: bool, notices: list[str]) -> Settings:
    data, train, count = config.data, config.train, len(config.decoder.unets)
    per_step = data.batch_size * _processes()
    length = {"epochs": train.epochs}
    if train.epoch_samples:
        length = {"steps": math.ceil(train.epochs * train.epoch_samples / per_step)}
    columns = {key: per_unet(f"train.{key}", getattr(train, key), count) for key in sorted(_ENGINE_KEYS)}
    trainings = [_training({key: each[i] for key, each in columns.items()}) for i in range(count)]

    crop, flip = data.transforms.RandomResizedCrop, data.transforms.RandomHorizontalFlip
    augmentation: Settings = {"flip_prob": flip.p if flip else 0}
    augmentation |= {"crop_scale": crop.scale, "crop_ratio": crop.ratio} if crop else {}
    has_files, has_clip = (
        data.img_embeddings_url or data.text_embeddings_url,
        config.decoder.clip or other_clip,
    )
    reading = {
        "image_embeddings": data.img_embeddings_url or None,
        "text_embeddings": data.text_embeddings_url or None,
        "index_width": data.index_width if has_files else None,
        "workers": data.num_workers,
        "augmentation": augmentation if crop or flip else None,
    } | ({"embeddings": "on_the_fly"} if has_clip and not data.img_embeddings_url else {})
    if not has_files and "index_width" in data.model_fields_set:
        notices.append(no_effect("data.index_width", "it finds rows in embedding files, and none are named"))
    if has_clip and data.text_embeddings_url:
        notices.append("data.text_embeddings_url serves only where the shards have no captions for the CLIP.")

    evaluation = {ours: getattr(config.evaluate, key) for key, ours in _METRICS.items()}
    evaluation |= {"samples": config.evaluate.n_evaluation_samples, "pictures": train.n_sample_images}
    evaluation |= {"validation_samples": train.validation_samples} if train.validation_samples else {}
    return {
        "seed": config.seed,
        "data": reading,
        "decoder": {"train": [each | length | {"batch_size": data.batch_size} for each in trainings]},
        "drawing": {"cond_scale": train.cond_scale},
        "evaluation": evaluation | {"batch_size": data.batch_size},
        "checkpoints": {"every_steps": math.ceil(train.save_every_n_samples / per_step)},
    }


def _prior_settings(config: TrainDiffusionPriorConfig) -> Settings:
    data, train = config.data, config.train
    training = _training(train.model_dump(include=_ENGINE_KEYS))
    stated = "eval_timesteps" in train.model_fields_set
    steps = [count if stated else min(count, config.prior.timesteps) for count in train.eval_timesteps]
    return {
        "seed": train.random_seed,
        "data": {"metadata": data.meta_url or None, "max_samples": data.num_data_points},
        "prior": {"train": training | {"epochs": train.epochs, "batch_size": data.batch_size}},
        "evaluation": {"prior_timesteps": steps, "batch_size": data.batch_size},
        # Each checkpoint is validated, so the shorter of the two times serves both.
        "checkpoints": {"every_seconds": min(train.save_every_seconds, data.eval_every_seconds)},
    }


def _training(options: Settings) -> Settings:
    unset = {"warmup_steps": options["warmup_steps"] or 0, "max_grad_norm": options["max_grad_norm"] or None}
    return options | unset | {"decay": "constant"}


def _held_out(splits: Splits, notices: list[str]) -> float:
    if splits.val and splits.test:
        notices.append(
            "data.splits.val and data.splits.test are held out as one split, which is never trained on."
        )
    return round(splits.val + splits.test, 9) or 0


def _unets(config: TrainDecoderConfig) -> tuple[int, ...]:
    if config.train.unet_training_mask is None:
        return ()
    mask = per_unet("train.unet_training_mask", config.train.unet_training_mask, len(config.decoder.unets))
    if not any(mask):
        raise ConfigError("train.unet_training_mask leaves no Unet to train. Set one entry to true.")
    return tuple(number for number, trained in enumerate(mask, start=1) if trained)


def _processes() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def _device(config: TrainDecoderConfig, notices: list[str]) -> str | None:
    import torch

    if "device" not in config.train.model_fields_set:
        return None
    if config.train.device.startswith("cuda") and not torch.cuda.is_available():
        notices.append(no_effect("train.device", "this machine has no CUDA GPU"))
        return None
    if config.train.device.startswith("cuda:") and _processes() > 1:
        notices.append("train.device names one GPU, but each process takes its own.")
        return "cuda"
    return config.train.device


def _mixed_precision(device: str | None) -> str:
    import torch

    from ...engine.hardware import has_fast_bf16

    on_gpu = torch.cuda.is_available() and device != "cpu"
    return "fp16" if on_gpu and not has_fast_bf16(torch.device("cuda")) else "bf16"


def _start(
    kind: str, section: DecoderSection | PriorSection, file: str | None, seed: int, notices: list[str]
) -> tuple[Settings, dict[str, Callable[[], Models]]]:
    """The model, its first weights and its CLIP, and the functions that load those."""
    settings: Settings = {}
    loaders: dict[str, Callable[[], Models]] = {}
    foreign = file if file and not file.partition("?")[0].endswith(SUFFIX) else None

    @cache
    def imported() -> Any:
        return foreign and _import(foreign, section)

    def clip() -> Models:
        import torch

        assert section.clip
        if imported() and imported().clip:
            return {}
        torch.manual_seed(seed)
        return {"clip": section.clip.create()}

    if foreign:
        notices.append(
            f"Training starts from the weights in {file}; its optimizer and step count stay behind."
        )
        # The import gives the model's config too, with the arithmetic of the version that wrote the file.
        settings["init_from"] = foreign
        loaders[foreign] = lambda: {kind: imported()} | ({"clip": imported().clip} if imported().clip else {})
    else:
        settings[kind] = {"model": section.translated().model_dump(mode="json", exclude_unset=True)}
    if file and not foreign:
        # Each Unet goes on from its own copy.
        is_a_copy = file.endswith(f"/latest{SUFFIX}")
        settings["checkpoints"] = {"load_from": file.rsplit("/", 2)[0] if is_a_copy else file}
    if section.clip:
        name = (
            f"{section.clip.make}: {section.clip.model}" if section.clip.is_pretrained else section.clip.make
        )
        settings["clip"], loaders[name] = {"pretrained": name}, clip
        if not (section.clip.is_pretrained or foreign):
            notices.append(
                f"The {name} has random weights, so its embeddings mean little. Give --clip a trained one."
            )
    return settings, loaders


def _import(url: str, section: DecoderSection | PriorSection) -> "Decoder | DiffusionPrior":
    from ..importing.checkpoint import import_checkpoint

    with tempfile.TemporaryDirectory() as scratch:
        return import_checkpoint(remote.download(url, Path(scratch)), section)
