"""A diffusers scheduler's config, as the options of a prior or a decoder."""

from collections.abc import Mapping
from typing import Any

from .errors import CheckpointError
from .options import SchedulerConfig

# Each class, with the sampler that takes its steps and the options that it lacks, whatever a file says.
_CLASSES: dict[str, tuple[str, dict[str, Any]]] = {
    "DDPMScheduler": ("ddpm", {}),
    "DDIMScheduler": ("ddim", {}),
    "UnCLIPScheduler": (
        "ddpm",
        {"beta_schedule": "squaredcos_cap_v2", "timestep_spacing": "linspace", "thresholding": False},
    ),
}
_DEFAULTS: dict[str, Any] = {
    "num_train_timesteps": 1000,
    "beta_start": 1e-4,
    "beta_end": 0.02,
    "clip_sample": True,
    "clip_sample_range": 1.0,
    "dynamic_thresholding_ratio": 0.995,
    "sample_max_value": 1.0,
    "steps_offset": 0,
}
_SCHEDULES = {
    "linear": "linear",
    "scaled_linear": "quadratic",
    "sigmoid": "sigmoid",
    "squaredcos_cap_v2": "cosine",
}
_VARIANCES: dict[str, Any] = {
    "fixed_small": "small",
    "fixed_small_log": "small",
    "fixed_large": "large",
    "learned_range": None,
}
# The values that we follow. The first is the default.
_CHOICES: dict[str, tuple[Any, ...]] = {
    "beta_schedule": tuple(_SCHEDULES),
    "prediction_type": ("epsilon", "sample", "v_prediction"),
    "timestep_spacing": ("leading", "trailing", "linspace"),
    "variance_type": tuple(_VARIANCES),
    "thresholding": (False, True),
    "trained_betas": (None,),
    "rescale_betas_zero_snr": (False,),
}


def scheduler_options(config: Mapping[str, Any]) -> dict[str, Any]:
    """Keywords for a `DiffusionPrior` or a `Decoder`, from the content of a `scheduler_config.json`."""
    name = str(config.get("_class_name"))
    if name not in _CLASSES:
        raise CheckpointError(f"The model's scheduler is a {name:.60}, but we load {', '.join(_CLASSES)}.")
    sampler, fixed = _CLASSES[name]
    # Kandinsky's authors threshold with no upper limit, which a file states as null.
    given = {key: value for key, value in config.items() if value is not None or key == "sample_max_value"}
    if given.get("predict_epsilon") is False:  # Files from before `prediction_type`.
        given.setdefault("prediction_type", "sample")
    found = _DEFAULTS | {key: values[0] for key, values in _CHOICES.items()} | given | fixed
    for key, values in _CHOICES.items():
        if found[key] not in values:
            raise CheckpointError(
                f"The model's scheduler has {key} {found[key]!r:.60}, but we load "
                f"{', '.join(map(str, values))}."
            )
    schedule, dynamic = _SCHEDULES[found["beta_schedule"]], found["thresholding"]
    clamp = found["clip_sample_range"] if found["clip_sample"] else None
    return {
        "timesteps": found["num_train_timesteps"],
        "beta_schedule": schedule,
        "predict_x_start": found["prediction_type"] == "sample",
        "predict_v": found["prediction_type"] == "v_prediction",
        "sampler": sampler,
        "scheduler": SchedulerConfig(
            beta_range=None if schedule == "cosine" else (found["beta_start"], found["beta_end"]),
            timestep_spacing=found["timestep_spacing"],
            steps_offset=found["steps_offset"] if found["timestep_spacing"] == "leading" else 0,
            fixed_variance=_VARIANCES[found["variance_type"]],
            clip_sample_range=found["sample_max_value"] if dynamic else clamp,
            dynamic_thresholding_ratio=found["dynamic_thresholding_ratio"] if dynamic else None,
        ),
    }
