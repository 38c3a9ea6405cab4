"""Loading a preset, and choosing one."""

from pathlib import Path

from diffusion_core.errors import ConfigError, unknown_name

from ...stages.spec import Settings
from .parsing import read_settings

_FOLDER = Path(__file__).parents[1] / "presets"
NAMES = sorted(path.stem for path in _FOLDER.glob("*.yaml"))
NO_PRESET, FINETUNE = "none", "finetune"

# A rough figure, and it only has to pick among presets that lie 30 times or more apart in cost.
_CORES_PER_GPU = 200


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
