"""The configs of dalle2-laion, which name the files of a prior and of each Unet."""

from pathlib import Path, PurePosixPath
from typing import Any, Literal
from urllib.parse import urlsplit

from pydantic import Field, PositiveInt, model_validator
from typing_extensions import Self

from diffusion_core.errors import ConfigError
from diffusion_core.files import read_json

from .models import ClipSection, without_nulls
from .notices import Section, no_effect

_WITHOUT_EFFECT = {
    "devices": "the device is chosen when the model runs",
    "load_on_cpu": "the device is chosen when the model runs",
    "strict_loading": "every tensor must fit, since one that is skipped turns the pictures into noise",
}


class File(Section):
    load_type: Literal["local", "url"]
    path: str
    cache_dir: str | None = None
    filename_override: str | None = None

    @property
    def place(self) -> str:
        """The copy that dalle2-laion has downloaded, if there is one, or else `path`."""
        if self.load_type == "url" and self.cache_dir:
            name = self.filename_override or PurePosixPath(urlsplit(self.path).path).name
            if (cached := Path(self.cache_dir, name).expanduser()).is_file():
                return str(cached)
        return self.path


class PriorSource(Section):
    _prefix = "prior."

    load_model_from: File
    load_config_from: File | None = None
    default_sample_timesteps: PositiveInt | None = None
    default_cond_scale: float | None = None


class UnetSource(Section):
    _prefix = "decoder.unet_sources."

    unet_numbers: tuple[PositiveInt, ...] = Field(min_length=1)
    load_model_from: File
    load_config_from: File | None = None
    default_sample_timesteps: tuple[PositiveInt | None, ...] | None = None
    default_cond_scale: tuple[float, ...] | None = None

    @model_validator(mode="after")
    def _one_each(self) -> Self:
        for name in "default_sample_timesteps", "default_cond_scale":
            if len(getattr(self, name) or self.unet_numbers) != len(self.unet_numbers):
                raise ValueError(f"{name} should have one value for each of unet_numbers")
        return self


class DecoderSources(Section):
    _prefix = "decoder."

    unet_sources: tuple[UnetSource, ...] = Field(min_length=1)

    def per_unet(self, name: str) -> list[Any]:
        """That option's value for each Unet, in order, and `None` where it is unset."""
        values = {
            number: given[index] if (given := getattr(source, name)) else None
            for source in self.unet_sources
            for index, number in enumerate(source.unet_numbers)
        }
        return [values[number] for number in sorted(values)]


class LaionConfig(Section):
    decoder: DecoderSources | None = None
    prior: PriorSource | None = None
    clip: ClipSection | None = None

    @classmethod
    def from_json_path(cls, path: Path) -> Self:
        file = without_nulls(read_json(path))
        marks = {"decoder": "unet_sources", "prior": "load_model_from"}
        if not any(isinstance(file.get(part), dict) and key in file[part] for part, key in marks.items()):
            raise ConfigError(
                f"{path} has no decoder.unet_sources, so it names no checkpoints. If it is a training "
                "config, give the checkpoint as FILE, and this as --config."
            )
        for key in sorted(file.keys() & _WITHOUT_EFFECT.keys()):
            if file.pop(key) is not True:
                no_effect(key, _WITHOUT_EFFECT[key])
        return cls.model_validate(file)
