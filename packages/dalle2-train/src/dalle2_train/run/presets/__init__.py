"""Presets, which are the YAML files here, and how one is chosen and shaped to a picture size."""

from pathlib import Path

from diffusion_core.errors import ConfigError, unknown_name

from ..planning.settings import Settings, merged, read_settings

_FOLDER = Path(__file__).parent
NAMES = sorted(path.stem for path in _FOLDER.glob("*.yaml"))
NO_PRESET = "none"

# A rough figure, and it only has to pick among presets that lie 30 times or more apart in cost.
_CORES_PER_GPU = 200
_MAX_UPSAMPLING = 4


def load_preset(name: str) -> Settings:
    if name == NO_PRESET:
        return {"preset": name}
    if name not in NAMES:
        raise ConfigError(f"There is an {unknown_name('preset', name, [*NAMES, NO_PRESET])}")
    return {"preset": name} | read_settings(_FOLDER / f"{name}.yaml")


def choose_preset(gpus: int, cores: int, minutes: float | None, samples: int) -> str:
    """The largest preset that the time can train and the data can fill."""
    core_hours = (gpus * _CORES_PER_GPU or cores) * (minutes or (60 if gpus else 10)) / 60
    if gpus and core_hours >= 12 * _CORES_PER_GPU and samples >= 100_000:
        return "base"
    return "small" if core_hours >= 24 else "tiny"


def cascade_sizes(first: int, size: int) -> list[int]:
    """The sizes that lead to `size`, when the first Unet is made for about `first`."""
    sizes = [size if size <= 1.5 * first else first]
    while sizes[-1] < size:
        sizes.append(min(size, sizes[-1] * _MAX_UPSAMPLING))
    return sizes


def with_sizes(decoder: Settings, sizes: list[int]) -> Settings:
    """A preset's decoder with one Unet per size. Its last upsampler serves for any beyond its own."""

    def each(entries: list[Settings]) -> list[Settings]:
        return [merged(entries[min(i, len(entries) - 1)]) for i in range(len(sizes))]

    model = decoder["model"] | {"image_sizes": sizes}
    for name in (
        "unets",
        "sample_timesteps",
        "beta_schedule",
        "use_noise_for_lowres_cond",
        "random_crop_sizes",
    ):
        if isinstance(model.get(name), list):
            model[name] = each(model[name])
    if (crops := model.get("random_crop_sizes")) and all(map(_is_size, sizes)):
        sides = [min(size) if isinstance(size, list) else size for size in sizes]
        model["random_crop_sizes"] = [
            c if c and c < side else None for c, side in zip(crops, sides, strict=True)
        ]
    return {"model": model, "train": each(decoder["train"])}


def _is_size(size: object) -> bool:
    """What is not is refused later, with the other wrong values."""
    sides = size if isinstance(size, list) and size else [size]
    return all(isinstance(side, int) for side in sides)
