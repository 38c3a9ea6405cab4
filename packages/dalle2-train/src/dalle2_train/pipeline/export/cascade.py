"""One decoder from Unets that may have been trained in separate runs."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from dalle2_unet import Decoder
from dalle2_unet.config import DecoderConfig
from diffusion_core.errors import CheckpointError
from diffusion_core.weights import load_weights

from .stages import TrainedStage

log = logging.getLogger(__name__)

# Runs may differ in these and still have trained Unets of one cascade.
_FREE_OPTIONS = {"sampler", "sample_timesteps", "ddim_sampling_eta", "clip_identity"}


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
        log.warning(
            "Only %d of %d Unets are trained, so the export ends with Unet %d.", last, len(config.unets), last
        )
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
