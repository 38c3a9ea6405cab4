"""A preset, chosen for and fitted to the data and the hardware. It is the lowest layer of a new run."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from dalle2_data import Source
from diffusion_core.errors import ConfigError, unknown_name

from ...stages import SPECS
from ...stages.spec import Settings, Situation, Training
from ..data import used_part
from .settings import read_settings, trainings

if TYPE_CHECKING:
    from ...engine.runtime import Runtime
    from .request import Request

_MOST_WORKERS = 8
_FOLDER = Path(__file__).parents[1] / "presets"
NAMES = sorted(path.stem for path in _FOLDER.glob("*.yaml"))
NO_PRESET, FINETUNE = "none", "finetune"

# A rough figure, and it only has to pick among presets that lie 30 times or more apart in cost.
_CORES_PER_GPU = 200
_HELD_OUT_SHARE, _MOST_HELD_OUT, _FEWEST_TO_SPLIT = 0.05, 1000, 100


class Hardware(NamedTuple):
    processes: int
    gpus: int
    cores: int  # Of this machine.
    neighbours: int = 1  # The number of processes on this machine.

    @classmethod
    def of(cls, runtime: "Runtime") -> "Hardware":
        processes = runtime.num_processes
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        # A laptop's GPU is nearer to its cores than to the cards that the larger presets are for.
        gpus = 0 if runtime.device.type in ("cpu", "mps") else processes
        return cls(processes, gpus, cores, int(os.environ.get("LOCAL_WORLD_SIZE", "1")))

    @property
    def workers(self) -> int:
        """Readers per process. Without a GPU the cores are training."""
        return min(_MOST_WORKERS, self.cores // self.neighbours) if self.gpus else 0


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


def defaults(request: "Request", source: Source, hardware: Hardware, origin: Settings) -> Settings:
    """`origin` has the options of each model that is fine-tuned, by its section."""
    source = used_part(source, request.data_section())
    automatic = choose_preset(hardware.gpus, hardware.cores, _minutes(request), source.count)
    name = request.get("preset") or (FINETUNE if origin else automatic)
    if request.image_size and (origin or name == NO_PRESET or not source.has_images):
        raise ConfigError("--image-size shapes only a preset's new decoder. Leave it out.")
    if name == FINETUNE and not origin:
        raise ConfigError(f"The {name} preset has no models of its own. Add --from RUN.")
    preset = load_preset(name)
    if name == NO_PRESET:
        preset |= {section: {"model": model} for section, model in origin.items() if request.get(section)}
        stored = source.has_image_embed
    else:
        situation = Situation(source, request.command, request.get, request.image_size, origin)
        _fit_to_data(preset, situation)
        stored = situation.uses_stored_embeddings

    count = source.count
    held_out = min(int(count * _HELD_OUT_SHARE), _MOST_HELD_OUT) if count >= _FEWEST_TO_SPLIT else 0
    embeddings = "stored" if stored else "once"
    preset["data"] = {"embeddings": embeddings, "held_out": held_out, "workers": hardware.workers}
    # A batch that is larger than the data would only repeat it. The tiny preset's would leave a GPU idle.
    most = max((count - held_out) // hardware.processes, 2)
    factor = 4 if hardware.gpus and name == "tiny" else 1
    for training in trainings(preset):
        training["batch_size"] = min(training.get("batch_size", Training().batch_size) * factor, most)
    return preset


def _minutes(request: "Request") -> float | None:
    """A value that is not a number is refused later, with the other wrong values."""
    try:
        return float(request.get("minutes"))
    except (TypeError, ValueError):
        return None


def _fit_to_data(preset: Settings, situation: Situation) -> None:
    # The last stage comes first, because an earlier one may exist only to serve it.
    for spec in reversed(SPECS.values()):
        spec.fit_preset(preset, situation)
    for name, spec in SPECS.items():
        if not preset[name] and (situation.option(f"{name}.train") or situation.option(f"{name}.model")):
            raise ConfigError(f"There are options for a {name} that this run does not train. {spec.needs}")
