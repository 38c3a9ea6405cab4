"""From the predecessor's `data`, `train`, `evaluate` and `tracker` sections to our options."""

import glob
import math
import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from dalle2_data.files.names import as_url, is_local, is_pipe, is_web
from dalle2_data.files.storage import MAX_SHARDS, find
from dalle2_unet.config.decoder import per_unet
from diffusion_core.config import Config
from diffusion_core.errors import ConfigError

from ...engine.checkpoints import remote
from ...stages.spec import Settings
from ..configs.notices import no_effect, notice
from ..configs.training import (
    DecoderData,
    LogSection,
    SaveSection,
    Splits,
    TrackerSection,
    TrainDecoderConfig,
    TrainDiffusionPriorConfig,
)

_EMA_KEYS = ("use_ema", "ema_beta", "ema_update_after_step", "ema_update_every")
_ENGINE_KEYS = ("lr", "wd", "max_grad_norm", "warmup_steps", *_EMA_KEYS)
_METRICS = {"FID": "fid", "IS": "inception_score", "KID": "kid", "LPIPS": "lpips"}
_WANDB_KEYS = {"project": "project", "entity": "entity", "name": "run_name", "id": "run_id"}  # Ours: theirs.
_SERVICE_OF_KEY = {"file_path": "local", "url": "url", "huggingface_repo": "huggingface"}


def decoder_settings(config: TrainDecoderConfig, has_clip: bool, processes: int) -> Settings:
    data, train, count = config.data, config.train, len(config.decoder.unets)
    per_step = data.batch_size * processes
    shared = {"batch_size": data.batch_size}
    if train.epoch_samples:
        shared["steps"] = math.ceil(train.epochs * train.epoch_samples / per_step)
    else:
        shared["epochs"] = train.epochs
    columns = {key: per_unet(f"train.{key}", getattr(train, key), count) for key in _ENGINE_KEYS}
    trainings = [_training({key: values[i] for key, values in columns.items()}) for i in range(count)]

    evaluation = {ours: getattr(config.evaluate, key) for key, ours in _METRICS.items()}
    evaluation |= {"samples": config.evaluate.n_evaluation_samples, "pictures": train.n_sample_images}
    if train.validation_samples:
        evaluation["validation_samples"] = train.validation_samples
    return {
        "seed": config.seed,
        "data": _reading(data, has_clip),
        "decoder": {"train": [training | shared for training in trainings]},
        "drawing": {"cond_scale": train.cond_scale},
        "evaluation": evaluation | {"batch_size": data.batch_size},
        "checkpoints": {"every_steps": math.ceil(train.save_every_n_samples / per_step)},
    }


def prior_settings(config: TrainDiffusionPriorConfig) -> Settings:
    data, train = config.data, config.train
    training = _training({key: getattr(train, key) for key in _ENGINE_KEYS})
    steps = train.eval_timesteps
    if "eval_timesteps" not in train.model_fields_set:
        steps = [min(count, config.prior.timesteps) for count in steps]
    return {
        "seed": train.random_seed,
        "data": {
            "metadata": data.meta_url or None,
            "max_samples": data.num_data_points,
            "held_out": _held_out(data.splits),
        },
        "prior": {"train": training | {"epochs": train.epochs, "batch_size": data.batch_size}},
        "evaluation": {"prior_timesteps": steps, "batch_size": data.batch_size},
        # Each checkpoint is validated, so the shorter of the two times serves both.
        "checkpoints": {"every_seconds": min(train.save_every_seconds, data.eval_every_seconds)},
    }


def _reading(data: DecoderData, has_clip: bool) -> Settings:
    augmentation: Settings = {}
    if crop := data.transforms.RandomResizedCrop:
        augmentation |= {"crop_scale": crop.scale, "crop_ratio": crop.ratio}
    if flip := data.transforms.RandomHorizontalFlip:
        augmentation["flip_prob"] = flip.p
    reading: Settings = {
        "image_embeddings": data.img_embeddings_url or None,
        "text_embeddings": data.text_embeddings_url or None,
        "workers": data.num_workers,
        "held_out": _held_out(data.splits),
        "augmentation": augmentation or None,
    }
    if data.img_embeddings_url or data.text_embeddings_url:
        reading["index_width"] = data.index_width
    elif "index_width" in data.model_fields_set:
        no_effect("data.index_width", "it finds rows in embedding files, and none are named")
    if has_clip and not data.img_embeddings_url:
        reading["embeddings"] = "on_the_fly"
    if has_clip and data.text_embeddings_url:
        notice("data.text_embeddings_url serves only where the shards have no captions for the CLIP.")
    return reading


def _training(options: Settings) -> Settings:
    """In the predecessor, the learning rate never decays, null means no warm-up, and 0 no clipping."""
    return options | {
        "decay_share": 0,
        "warmup_steps": options["warmup_steps"] or 0,
        "max_grad_norm": options["max_grad_norm"] or None,
    }


def _held_out(splits: Splits) -> float:
    if splits.val and splits.test:
        notice("data.splits.val and data.splits.test are held out as one split, which is never trained on.")
    return round(splits.val + splits.test, 9) or 0


def shard_pattern(data: DecoderData) -> str:
    """Where the shards can be listed, only those that exist: `end_shard` is often just a large number."""
    url, numbers = as_url(data.webdataset_base_url), range(data.start_shard, data.end_shard + 1)
    if len(around := re.split(r"\{0?\}", url)) != 2:
        raise ConfigError(
            f"data.webdataset_base_url is {url}, but should have one {{}} for the shard's number."
        )
    before, after = around
    if is_pipe(url) or is_web(url):
        if len(numbers) > MAX_SHARDS:
            raise ConfigError(
                f"The shards at {url} cannot be listed. Set data.end_shard to the last one's number."
            )
        present = list(numbers)
    else:
        present = sorted(number for number in _listed(before, after, data) if number in numbers)
        if not present:
            raise ConfigError(
                f"There is no shard from {before}{_label(numbers[0], data)}{after} on. "
                "Check data.webdataset_base_url, start_shard and shard_width."
            )
        if len(present) < len(numbers) and "end_shard" in data.model_fields_set:
            notice(f"Of the {len(numbers):,} shards up to data.end_shard, {len(present):,} exist.")
    return before + _braces([_label(number, data) for number in present]) + after


def _listed(before: str, after: str, data: DecoderData) -> set[int]:
    """The numbers of the shards that exist, and are padded as the config says."""
    pattern = f"{glob.escape(before)}*{glob.escape(after)}" if is_local(before) else f"{before}*{after}"
    prefix = before.rpartition("/")[2]
    labels = (name.removesuffix(after).rpartition("/")[2].removeprefix(prefix) for name in find(pattern))
    return {int(label) for label in labels if label.isdecimal() and label == _label(int(label), data)}


def _label(number: int, data: DecoderData) -> str:
    return str(number).zfill(data.shard_width)


def _braces(labels: list[str]) -> str:
    """Consecutive numbers of one width become a range."""
    runs: list[list[str]] = []
    for label in labels:
        if runs and int(label) == int(runs[-1][-1]) + 1 and len(label) == len(runs[-1][-1]):
            runs[-1].append(label)
        else:
            runs.append([label])
    parts = [f"{{{run[0]}..{run[-1]}}}" if len(run) > 1 else run[0] for run in runs]
    return "{" + ",".join(parts) + "}" if len(parts) > 1 else parts[0]


def tracker_settings(tracker: TrackerSection) -> Settings:
    log = tracker.log
    trackers: Settings = {"console": log.log_type != "dummy"}
    if log.log_type == "wandb":
        trackers["wandb"] = {ours: getattr(log, f"wandb_{key}") or None for ours, key in _WANDB_KEYS.items()}
    _name_unused(log, "tracker.log", "log_type")
    places = [place for save in tracker.save for place in _places(save, log)]
    checkpoints: Settings = {"copy_to": list(dict.fromkeys(places))}
    if any(save.save_all for save in tracker.save):
        checkpoints["keep_last"] = None
    return {"tracker": trackers, "checkpoints": checkpoints}


def file_to_load(tracker: TrackerSection) -> str | None:
    load = tracker.load
    _name_unused(load, "tracker.load", "load_from")
    if load.only_auto_resume:
        reason = "a run resumes from its own folder; to start from a file, turn off only_auto_resume"
        no_effect(f"tracker.load.{load.place_key or 'only_auto_resume'}", reason)
    if load.only_auto_resume or load.place_key is None:
        return None
    if load.load_from != "wandb":
        return as_url(getattr(load, load.place_key))
    entity, project, run = _run_path(load.wandb_run_path, tracker.log, "load", parts=3)
    return f"wandb://{entity}/{project}/runs/{run}/{load.wandb_file_path}"


def _places(save: SaveSection, log: LogSection) -> Iterator[str]:
    _name_unused(save, "tracker.save", "save_to")
    if not (save.save_latest_to or save.save_best_to) and save.save_to != "local":
        no_effect(f"tracker.save.save_to {save.save_to}", "save_latest_to and save_best_to are unset")
    for label, path in ("latest", save.save_latest_to), ("best", save.save_best_to):
        if path:
            place = _place(path, save, log)
            file = remote.address(place, "STAGE", label)
            notice(f"tracker.save.save_{label}_to is {path}; here that file is {file}.")
            yield place


def _place(path: str, save: SaveSection, log: LogSection) -> str:
    """Our files are named by stage, so of a path only the folder before any {field} can be kept."""
    fixed = path.replace("\\", "/").partition("{")[0]
    folder = PurePosixPath(fixed) if fixed.endswith("/") else PurePosixPath(fixed).parent
    if save.save_to == "local":
        return as_url(str(folder if folder.name == "checkpoints" else folder / "checkpoints"))
    if save.save_to == "huggingface":
        return f"hf://{PurePosixPath(save.huggingface_repo or '', str(folder).lstrip('/'))}"
    return "wandb://" + "/".join(_run_path(save.wandb_run_path, log, "save", parts=2))


def _run_path(given: str | None, log: LogSection, section: str, parts: int) -> list[str]:
    logged = [log.wandb_entity or "", log.wandb_project or "", log.wandb_run_id or ""]
    path = given.split("/") if given else logged
    if len(path) < parts or not all(path[:parts]):
        raise ConfigError(f"tracker.{section} names no W&B run. Give wandb_run_path as entity/project/run.")
    return path[:parts]


def _name_unused(section: Config, path: str, choice: str) -> None:
    """The key `choice` picks a service, and the keys of the other services have no effect."""
    chosen = getattr(section, choice)
    for key, value in section:
        service = "wandb" if key.startswith("wandb_") else _SERVICE_OF_KEY.get(key, chosen)
        if value and service != chosen:
            no_effect(f"{path}.{key}", f"{choice} is {chosen or 'null'}")
