"""Loading a preset, choosing one, and shaping its decoder to a picture size."""

from pathlib import Path
from typing import Any

from diffusion_core.errors import ConfigError, unknown_name

from .parsing import read_settings
from .settings import Settings, merged

_FOLDER = Path(__file__).parents[1] / "presets"
NAMES = sorted(path.stem for path in _FOLDER.glob("*.yaml"))
NO_PRESET = "none"

# A rough figure, and it only has to pick among presets that lie 30 times or more apart in cost.
_CORES_PER_GPU = 200
_MAX_UPSAMPLING = 4
_PER_UNET = ("unets", "sample_timesteps", "beta_schedule", "use_noise_for_lowres_cond", "random_crop_sizes")


def load_preset(name: str) -> Settings:
    if name == NO_PRESET:
        return {"preset": name}
    if name not in NAMES:
        raise ConfigError(f"There is an {unknown_name('preset', name, [*NAMES, NO_PRESET])}")
    return {"preset": name} | read_settings(_FOLDER / f"{name}.yaml")


def choose_preset(gpus: int, cores: int, minutes: float | None, samples: int) -> str:
    """The largest preset that the time can train and the data can fill."""
    if gpus:
        cores = gpus * _CORES_PER_GPU
    minutes = minutes or (60 if gpus else 10)
    core_hours = cores * minutes / 60
    if gpus and core_hours >= 12 * _CORES_PER_GPU and samples >= 100_000:
        return "base"
    return "small" if core_hours >= 24 else "tiny"


def cascade_sizes(first: int, size: int) -> list[int]:
    """The sizes that lead to `size`, when the first Unet is made for about `first`."""
    sizes = [size if size <= 1.5 * first else first]
    while sizes[-1] < size:
        sizes.append(min(size, sizes[-1] * _MAX_UPSAMPLING))
    return sizes


def with_sizes(decoder: Settings, sizes: list[Any]) -> Settings:
    """A preset's decoder with one Unet per size. Its last upsampler serves for any beyond its own."""

    def one_per_size(entries: list[Any]) -> list[Any]:
        return [merged(entries[min(i, len(entries) - 1)]) for i in range(len(sizes))]

    model = decoder["model"] | {"image_sizes": sizes}
    for name in _PER_UNET:
        if isinstance(model.get(name), list):
            model[name] = one_per_size(model[name])
    if crops := model.get("random_crop_sizes"):
        model["random_crop_sizes"] = [
            crop if crop and crop < short_side(size) else None
            for crop, size in zip(crops, sizes, strict=True)
        ]
    return {"model": model, "train": one_per_size(decoder["train"])}


def short_side(size: Any) -> int:
    """Of a side or a [height, width] pair. Anything else gives 0, and is refused with the whole config."""
    sides = size if isinstance(size, list) else [size]
    return min(sides, default=0) if all(isinstance(side, int) for side in sides) else 0
