"""What the user asked for, on the command line or in a call of `train`."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic_core import to_jsonable_python

from dalle2_data import Source
from dalle2_data.files.names import as_url
from dalle2_data.shards.counts import counting
from diffusion_core.config import Config
from diffusion_core.errors import ConfigError, InputError, unknown_name
from diffusion_core.files import PathLike
from diffusion_core.options import checked_classes

from ..sizes import ImageSize, read_size
from ..stages.data import DataOpening, DataSection, data_options, open_data
from ..stages.spec import Settings
from .config import (
    RunConfig,
    check_readings,
    from_paths,
    load_preset,
    lookup,
    merged,
    nested,
    parse_assignment,
    read_settings,
    sections_in,
    trainings,
    without_replaced,
)
from .folder import RunFolder
from .limits import check_limits

if TYPE_CHECKING:
    from diffusion_core.clip import Clip

Models = dict[str, Any]  # By the name of their folder in a run.
# For values of init_from and clip.pretrained that name something other than our own files.
Loaders = Mapping[str, Callable[[], Models]]
Overrides = Mapping[str, Any] | Sequence[str] | str

VAE = "vqgan.pretrained"
# The option that a flag sets, where their names differ.
_FLAG_OPTIONS = {"from_": "init_from", "prior": "prior_from", "vae": VAE, "preserve": "tuning.preserve"}
_FLAG_OPTIONS |= {"sample_steps": "distill.sample_steps", "guidance": "distill.cond_scale"}
MODEL_NAMES = ("init_from", "prior_from")  # Options that hold a folder or a Hub id.
_PLACES = (
    "data.image_embeddings",
    "data.text_embeddings",
    "data.metadata",
    "checkpoints.copy_to",
    "checkpoints.load_from",
)


@dataclass
class Request:
    command: str  # run, embed, or the section of the one stage to train.
    data: Any  # A path or URL as a string, or a Python object that `open_source` takes.
    options: tuple[Settings, ...] = ()  # Each layer lies on top of those before it.
    image_size: ImageSize | None = None
    unets: tuple[int, ...] = ()  # Of the decoder, only these.
    device: Any = None  # A name, or a torch.device.
    loaders: Loaders = field(default_factory=dict)
    classes: Sequence[type] = ()
    clip: "Clip | None" = None  # A CLIP that was given as an object.

    def __post_init__(self) -> None:
        """Refuses at once what is wrong whatever the data and the device."""
        for layer in self.options:
            _check_keys(layer, RunConfig)
            check_limits(layer)
            if layer.get("minutes") and layer.get("steps"):
                raise ConfigError("Both minutes and steps are given. Keep one.")
        if name := self.get("preset"):
            load_preset(name)
        self.options = tuple(map(_with_absolute_places, self.options))

    @property
    def place(self) -> str | None:
        """The data's path or URL, or None for data from Python."""
        return self.data if isinstance(self.data, str) else None

    def get(self, path: str) -> Any:
        """The uppermost value at a dotted path, unchecked."""
        values = (lookup(layer, path) for layer in reversed(self.options))
        return next((value for value in values if value is not None), None)

    def over(self, layer: Settings) -> "Request":
        """The same request, with `layer` beneath the user's options."""
        return replace(self, options=(layer, *self.options))

    def laid_on(self, base: Settings) -> RunConfig:
        """Merges the user's options onto a preset or a stored config, and validates the result."""
        settings = merged(without_replaced(base, merged(base, *self.options)))
        for layer in self.options:
            # A limit for the whole run replaces every limit below it, the stages' own too.
            if {"minutes", "steps"} & layer.keys():
                settings |= {"minutes": None, "steps": None}
            if layer.get("minutes") or layer.get("steps"):
                for training in trainings(settings):
                    training |= {"steps": None, "epochs": None}
            settings = merged(settings, layer)
        config = RunConfig.model_validate(settings)
        check_readings(settings, config.model_dump(mode="json"))
        suited = {name: spec.suited(config, self.get) for name, spec in config.specs.items()}
        return config if suited == config.specs else config.replace(**suited)

    def data_section(self, stored: DataSection | None = None) -> DataSection:
        layers = (layer["data"] for layer in self.options if "data" in layer)
        return DataSection.model_validate(merged(stored.model_dump() if stored else {}, *layers))

    def open_data(self, folder: RunFolder) -> Source:
        """A run that has begun remembers how its data is read."""
        with counting(self._in_every_rank if os.environ.get("WORLD_SIZE", "1") != "1" else None):
            return open_data(self.data, self.data_section(folder.config.data if folder.begun else None))

    def _in_every_rank(self, work: Callable[[int, int], list[Any]]) -> list[Any]:
        """If the work fails in one process, it does in all."""
        from ..engine import ranks
        from ..engine.runtime import make_runtime

        runtime = make_runtime(device=self.device)
        ranks.wait()  # The first wait sets up the connections, and must not be the long one.
        try:
            own = work(runtime.process_index, runtime.num_processes)
        except InputError as error:
            own = [error]
        ranks.wait()
        for result in (results := ranks.gather(own)):
            if isinstance(result, InputError):
                raise result
        return results


def make_request(
    command: str,
    data: Any,
    *,
    config: PathLike | Mapping[str, Any] | None = None,
    set: Overrides | None = None,
    clip: "PathLike | Clip | None" = None,
    image_size: int | Sequence[int] | str | None = None,
    unet: int | Sequence[int] | None = None,
    device: Any = None,
    classes: Sequence[type] = (),
    **flags: Any,
) -> Request:
    """The layers are the config file, then the flags, then each --set. Each of `flags` sets one option."""
    reading = {name: flags.pop(name) for name in (*DataOpening.model_fields, "first_line") if name in flags}
    options = {_FLAG_OPTIONS.get(name, name): value for name, value in flags.items()}
    options["data"] = data_options(**reading) or None
    adapter = None if isinstance(clip, str | os.PathLike) else clip
    if adapter is not None and (isinstance(adapter, type) or not hasattr(adapter, "identity")):
        wanted = "a name, a folder, or an object that meets the diffusion_core.Clip protocol"
        raise ConfigError(f"clip is {adapter!r:.60}, but should be {wanted}.")
    # The identity is in the name, so that a run refuses to resume with another CLIP.
    name = f"{type(adapter).__name__} {adapter.identity}" if adapter else clip
    if isinstance(set, Mapping):
        overrides = [nested(key, value) for key, value in _plain(set).items()]
    else:
        overrides = [parse_assignment(text) for text in ([set] if isinstance(set, str) else set or ())]
    layers = _config_layer(config), from_paths(_plain(options | {"clip.pretrained": name})), *overrides
    data = as_url(data) if isinstance(data, os.PathLike) else data
    size = None if image_size is None else read_size(image_size)
    unets = (unet,) if isinstance(unet, int) else tuple(unet or ())
    return Request(command, data, layers, size, unets, device, classes=checked_classes(classes), clip=adapter)


def _config_layer(config: PathLike | Mapping[str, Any] | None) -> Settings:
    settings = _plain(config or {}) if isinstance(config, Mapping | None) else read_settings(config)
    if any(lookup(settings, path) for path in ("unets", "decoder.unets", "prior.net")):
        raise ConfigError(
            "The config is laid out as one of dalle2-pytorch. Give such a file to `decoder` or `prior` as "
            "--config_file; with --config, a model's options go under decoder.model or prior.model."
        )
    return settings


def _plain(options: Mapping[str, Any]) -> Settings:
    """Tuples, paths, NumPy's numbers and config objects become what a file would hold."""

    def number(value: Any) -> Any:
        if isinstance(value, Real):
            return int(value) if isinstance(value, Integral) else float(value)
        raise ConfigError(
            f"An option is a {type(value).__name__}, but should be plain data. Name a model for from_ by "
            "its folder. Name a network by its kind, and pass it in classes."
        )

    return to_jsonable_python(dict(options), fallback=number)


def _check_keys(settings: Any, section: type[Config], path: str = "") -> None:
    """Finds a misspelt key in one layer, before the data is opened and the whole config can be validated."""
    entries = dict(enumerate(settings)) if isinstance(settings, list) else settings
    if not isinstance(entries, dict):
        return
    for key, value in entries.items():
        if path and str(key).isdecimal():
            _check_keys(value, section, f"{path}{key}.")
        elif key in section.model_fields:
            inner = set(sections_in(section.model_fields[key].annotation))
            # A network's keys depend on its kind, which another layer may give.
            for each in () if any("kind" in each.model_fields for each in inner) else inner:
                _check_keys(value, each, f"{path}{key}.")
        else:
            place = f"{path[:-1]} has" if path else "There is"
            raise ConfigError(f"{place} an {unknown_name('option', key, section.model_fields)}")


def _with_absolute_places(layer: Settings) -> Settings:
    """A run is resumed and evaluated from any folder."""

    def absolute(place: Any) -> Any:
        if isinstance(place, list):
            return [absolute(each) for each in place]
        return as_url(place) if isinstance(place, str) else place

    places = [*_PLACES, *(path for path in (*MODEL_NAMES, VAE) if not _is_hub_id(lookup(layer, path)))]
    return merged(layer, from_paths({path: absolute(lookup(layer, path)) for path in places}))


def _is_hub_id(name: Any) -> bool:
    """Beside a folder `runs`, "runs/typo" is a mistyped path."""
    is_named = isinstance(name, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(@.+)?", name)
    return bool(is_named) and not Path(name.partition("/")[0]).is_dir()
