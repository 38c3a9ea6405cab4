"""What the user asked for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from dalle2_data.files.names import as_url
from diffusion_core.errors import ConfigError

from ..config import RunConfig
from ..presets import load_preset
from .keys import check_keys
from .settings import Settings, lookup, merged, nested

if TYPE_CHECKING:
    from diffusion_core.pretrained import Pretrained

Models = dict[str, "Pretrained"]  # By the name of their folder in a run: clip, prior or decoder.

_PLACES = ("init_from", "data.image_embeddings", "data.text_embeddings", "data.metadata")


@dataclass
class Request:
    command: str  # run, or one stage: clip, prior, vqgan or decoder.
    data: str
    options: tuple[Settings, ...] = ()  # Each lies on top of those before it.
    image_size: int | None = None
    unets: tuple[int, ...] = ()  # Of the decoder, only these.
    device: str | None = None
    # For values of init_from and clip.pretrained that name something other than our own files.
    loaders: Mapping[str, Callable[[], Models]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        """Refuse at once what is wrong whatever the data and the device."""
        for layer in self.options:
            check_keys(layer, RunConfig)
            if layer.get("minutes") and layer.get("steps"):
                raise ConfigError("Both minutes and steps are given. Keep one.")
        if name := self.get("preset"):
            load_preset(name)
        self.options = tuple(map(_with_absolute_places, self.options))

    def get(self, path: str) -> Any:
        return next((v for layer in self.options[::-1] if (v := lookup(layer, path)) is not None), None)

    def section(self, name: str, base: Settings) -> Any:
        """One section of the options, on top of `base`."""
        return merged(base, *(layer[name] for layer in self.options if name in layer))

    def covers(self, stage: str) -> bool:
        if stage.startswith("unet"):
            wanted = not self.unets or int(stage.removeprefix("unet")) in self.unets
            return wanted and self.command in ("run", "decoder")
        return self.command in ("run", stage)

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


def trainings(settings: Settings) -> list[Settings]:
    """The `train` options of every stage, to change in place."""
    found = [lookup(settings, f"{name}.train") for name in ("clip", "prior", "vqgan")]
    unets = lookup(settings, "decoder.train")
    return [each for each in found + (unets if isinstance(unets, list) else []) if isinstance(each, dict)]


def _with_absolute_places(layer: Settings) -> Settings:
    """A run is resumed and evaluated from any folder."""
    places = {path: place for path in _PLACES if isinstance(place := lookup(layer, path), str)}
    return merged(layer, *(nested(path, as_url(place)) for path, place in places.items()))
