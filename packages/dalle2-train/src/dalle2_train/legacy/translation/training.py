"""From the predecessor's `data`, `train` and `evaluate` sections to our options."""

import math

from dalle2_unet.config.decoder import per_unet

from ...stages.spec import Settings
from ..configs.training import DecoderData, Splits, TrainDecoderConfig, TrainDiffusionPriorConfig
from .notices import no_effect

_EMA_KEYS = ("use_ema", "ema_beta", "ema_update_after_step", "ema_update_every")
_ENGINE_KEYS = ("lr", "wd", "max_grad_norm", "warmup_steps", *_EMA_KEYS)
_METRICS = {"FID": "fid", "IS": "inception_score", "KID": "kid", "LPIPS": "lpips"}


def decoder_settings(
    config: TrainDecoderConfig, has_clip: bool, processes: int, notices: list[str]
) -> Settings:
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
        "data": _reading(data, has_clip, notices),
        "decoder": {"train": [training | shared for training in trainings]},
        "drawing": {"cond_scale": train.cond_scale},
        "evaluation": evaluation | {"batch_size": data.batch_size},
        "checkpoints": {"every_steps": math.ceil(train.save_every_n_samples / per_step)},
    }


def prior_settings(config: TrainDiffusionPriorConfig, notices: list[str]) -> Settings:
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
            "held_out": _held_out(data.splits, notices),
        },
        "prior": {"train": training | {"epochs": train.epochs, "batch_size": data.batch_size}},
        "evaluation": {"prior_timesteps": steps, "batch_size": data.batch_size},
        # Each checkpoint is validated, so the shorter of the two times serves both.
        "checkpoints": {"every_seconds": min(train.save_every_seconds, data.eval_every_seconds)},
    }


def _reading(data: DecoderData, has_clip: bool, notices: list[str]) -> Settings:
    reading: Settings = {
        "image_embeddings": data.img_embeddings_url or None,
        "text_embeddings": data.text_embeddings_url or None,
        "workers": data.num_workers,
        "held_out": _held_out(data.splits, notices),
        "augmentation": _augmentation(data),
    }
    if data.img_embeddings_url or data.text_embeddings_url:
        reading["index_width"] = data.index_width
    elif "index_width" in data.model_fields_set:
        notices.append(no_effect("data.index_width", "it finds rows in embedding files, and none are named"))
    if has_clip and not data.img_embeddings_url:
        reading["embeddings"] = "on_the_fly"
    if has_clip and data.text_embeddings_url:
        notices.append("data.text_embeddings_url serves only where the shards have no captions for the CLIP.")
    return reading


def _augmentation(data: DecoderData) -> Settings | None:
    augmentation: Settings = {}
    if crop := data.transforms.RandomResizedCrop:
        augmentation |= {"crop_scale": crop.scale, "crop_ratio": crop.ratio}
    if flip := data.transforms.RandomHorizontalFlip:
        augmentation["flip_prob"] = flip.p
    return augmentation or None


def _training(options: Settings) -> Settings:
    """In the predecessor, the learning rate never decays, null means no warm-up, and 0 no clipping."""
    return options | {
        "decay_share": 0,
        "warmup_steps": options["warmup_steps"] or 0,
        "max_grad_norm": options["max_grad_norm"] or None,
    }


def _held_out(splits: Splits, notices: list[str]) -> float:
    if splits.val and splits.test:
        notices.append(
            "data.splits.val and data.splits.test are held out as one split, which is never trained on."
        )
    return round(splits.val + splits.test, 9) or 0
