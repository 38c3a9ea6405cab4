"""The newest weights of a run's stages, and the cascade that Unets from separate runs make together."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from dalle2_unet import Decoder
from dalle2_unet.config import DecoderConfig
from diffusion_core.errors import CheckpointError
from diffusion_core.model_folder import WEIGHTS_FILE
from diffusion_core.pretrained import load_weights, read_tensors

from ... import layout
from ...engine.checkpoints.folder import CheckpointFolder

log = logging.getLogger(__name__)

# Runs may differ in these and still have trained Unets of one cascade.
_FREE_OPTIONS = {"sampler", "sample_timesteps", "ddim_sampling_eta", "clip_identity"}


class TrainedStage(NamedTuple):
    source: Path
    config: dict[str, Any]  # Of the whole model, also for one Unet.
    weights: Callable[[], dict[str, Tensor]]
    step: int | None = None


def trained_stages(run: Path) -> dict[str, TrainedStage]:
    """A checkpoint is never older than the finished model, so it replaces that."""
    stages = {}
    for part in layout.parts_in(run) - {layout.CLIP}:
        config = layout.model_options(run, part)
        unets = {layout.unet_stage(i + 1): f"stages.{i}." for i in range(len(config.get("unets", ())))}
        for name, prefix in (unets if part == layout.DECODER else {part: ""}).items():
            stages[name] = TrainedStage(run / part, config, partial(_tensors_under, prefix, run / part))
    for folder in sorted((run / layout.CHECKPOINTS).glob("*")):
        exported = folder.name in (layout.CLIP, layout.PRIOR) or layout.unet_number(folder.name)
        checkpoint = CheckpointFolder(folder).newest_whole() if exported else None
        if checkpoint and (config := checkpoint.record.get("metadata", {}).get("config")):
            step = checkpoint.record["step"]
            stages[folder.name] = TrainedStage(Path(checkpoint.path), config, checkpoint.weights, step)
    if not stages and not layout.holds(run, layout.CLIP):
        raise CheckpointError(f"{run} holds no trained model and no checkpoint. Give the folder of a run.")
    return stages


def _tensors_under(prefix: str, folder: Path) -> dict[str, Tensor]:
    tensors = read_tensors(folder / WEIGHTS_FILE)
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def assemble(unets: Mapping[int, TrainedStage], classes: Sequence[type]) -> Decoder:
    """The cascade, as far as it is trained."""
    last = max(unets)
    if missing := set(range(1, last)) - unets.keys():
        raise CheckpointError(
            f"Unet {last} is trained, but no given run holds Unet {min(missing)}. "
            "Name the run that trained it too."
        )
    config = _shared_config(unets)
    if last < len(config.unets):
        log.warning("Only %d of %d Unets are trained, so the export ends there.", last, len(config.unets))
        config = _shortened(config, last)
    decoder = Decoder.from_config(config, classes=classes)
    for number, unet in unets.items():
        load_weights(decoder.stages[number - 1], unet.weights(), unet.source)
    return decoder


def _shared_config(unets: Mapping[int, TrainedStage]) -> DecoderConfig:
    config = DecoderConfig.model_validate(unets[1].config)
    for number, unet in unets.items():
        for name, value in DecoderConfig.model_validate(unet.config):
            if name not in _FREE_OPTIONS and value != getattr(config, name):
                raise CheckpointError(
                    f"Unet 1 from {unets[1].source} and Unet {number} from {unet.source} have decoders that "
                    f"differ in {name}. Train the Unets of one cascade with one config."
                )
    return config


def _shortened(config: DecoderConfig, count: int) -> DecoderConfig:
    """The config of the first `count` stages. Defaults that depend on their number are written out."""
    plans = config.stages[:count]
    # Every tuple has one value per Unet, except blur_sigma, which is a range.
    cut: dict[str, Any] = {
        name: value[:count] for name, value in config if isinstance(value, tuple) and name != "blur_sigma"
    }
    cut |= {
        "image_size": None,
        "condition_on_text_encodings": None,
        "beta_schedule": [plan.beta_schedule for plan in plans],
        "random_crop_sizes": [plan.crop_size for plan in plans],
        "use_blur_for_lowres_cond": [plan.blur_lowres for plan in plans],
        "use_noise_for_lowres_cond": [plan.noise_lowres for plan in plans],
    }
    return config.replace(**cut)
