"""A preset, fitted to the data and the hardware. It is the lowest layer of a new run's options."""

from dalle2_data import Source
from diffusion_core.errors import ConfigError

from ...stages import SPECS
from ...stages.spec import Settings, Situation, Training
from ..data import used_part
from .hardware import Hardware
from .presets import FINETUNE, NO_PRESET, choose_preset, load_preset
from .request import Request
from .settings import trainings

_HELD_OUT_SHARE, _MOST_HELD_OUT, _FEWEST_TO_SPLIT = 0.05, 1000, 100


def defaults(request: Request, source: Source, hardware: Hardware, origin: Settings) -> Settings:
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


def _minutes(request: Request) -> float | None:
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
