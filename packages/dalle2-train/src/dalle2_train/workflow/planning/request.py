"""What the user asked for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from dalle2_data import Source
from dalle2_data.files.names import as_url
from diffusion_core.config import Config
from diffusion_core.errors import ConfigError, unknown_name

from ...layout import part_of, unet_number
from ..config import DataSection, RunConfig, sections_in
from ..data import open_data
from ..folder import RunFolder
from .presets import load_preset
from .settings import Settings, from_paths, lookup, merged, trainings

if TYPE_CHECKING:
    from diffusion_core.pretrained import Pretrained

Models = dict[str, "Pretrained"]  # By the name of their folder in a run: clip, prior or decoder.
# For values of init_from and clip.pretrained that name something other than our own files.
Loaders = Mapping[str, Callable[[], Models]]

_PLACES = (
    "init_from",
    "data.image_embeddings",
    "data.text_embeddings",
    "data.metadata",
    "checkpoints.copy_to",
    "checkpoints.load_from",
)


@dataclass
class Request:
    command: str  # run, or one stage: clip, embed, prior, vqgan or decoder.
    data: str
    options: tuple[Settings, ...] = ()  # Each lies on top of those before it.
    image_size: int | None = None
    unets: tuple[int, ...] = ()  # Of the decoder, only these.
    device: str | None = None
    loaders: Loaders = field(default_factory=dict)

    def __post_init__(self) -> None:
        """Refuse at once what is wrong whatever the data and the device."""
        for layer in self.options:
            _check_keys(layer, RunConfig)
            if layer.get("minutes") and layer.get("steps"):
                raise ConfigError("Both minutes and steps are given. Keep one.")
        if name := self.get("preset"):
            load_preset(name)
        self.options = tuple(map(_with_absolute_places, self.options))

    @property
    def wants_vqgan(self) -> bool:
        return self.command == "vqgan" or bool(self.get("vqgan"))

    def get(self, path: str) -> Any:
        """The uppermost value at a dotted path, unchecked."""
        values = (lookup(layer, path) for layer in reversed(self.options))
        return next((value for value in values if value is not None), None)

    def covers(self, stage: str) -> bool:
        number = unet_number(stage)
        if number and self.unets and number not in self.unets:
            return False
        return self.command in ("run", part_of(stage))

    def laid_on(self, settings: Settings) -> Settings:
        """A limit for the whole run replaces every limit below it, the stages' own too."""
        settings = merged(settings)
        for layer in self.options:
            if {"minutes", "steps"} & layer.keys():
                settings |= {"minutes": None, "steps": None}
            if layer.get("minutes") or layer.get("steps"):
                for training in trainings(settings):
                    training |= {"steps": None, "epochs": None}
            settings = merged(settings, layer)
        return settings

    def data_section(self, stored: DataSection | None = None) -> DataSection:
        layers = (layer["data"] for layer in self.options if "data" in layer)
        return DataSection.model_validate(merged(stored.model_dump() if stored else {}, *layers))

    def open_data(self, folder: RunFolder) -> Source:
        """A run that has begun remembers how its data is read."""
        return open_data(self.data, self.data_section(folder.config.data if folder.begun else None))


def _check_keys(settings: Any, section: type[Config], path: str = "") -> None:
    """The config cannot do this itself, because a layer holds only a few of the options that it needs."""
    entries = dict(enumerate(settings)) if isinstance(settings, list) else settings
    if not isinstance(entries, dict):
        return
    for key, value in entries.items():
        if path and str(key).isdecimal():
            _check_keys(value, section, f"{path}{key}.")
        elif key in section.model_fields:
            for inner in set(sections_in(section.model_fields[key].annotation)):
                _check_keys(value, inner, f"{path}{key}.")
        else:
            place = f"{path[:-1]} has" if path else "There is"
            raise ConfigError(f"{place} an {unknown_name('option', key, section.model_fields)}")


def _with_absolute_places(layer: Settings) -> Settings:
    """A run is resumed and evaluated from any folder."""

    def absolute(place: Any) -> Any:
        if isinstance(place, list):
            return [absolute(each) for each in place]
        return as_url(place) if isinstance(place, str) else place

    return merged(layer, from_paths({path: absolute(lookup(layer, path)) for path in _PLACES}))
