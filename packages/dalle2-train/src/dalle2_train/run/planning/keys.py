"""The names of options, checked in settings that may hold only a few of them."""

from typing import Any

from diffusion_core.config import Config
from diffusion_core.errors import ConfigError, unknown_name

from ..config import sections_in


def check_keys(settings: Any, section: type[Config], path: str = "") -> None:
    entries = dict(enumerate(settings)) if isinstance(settings, list) else settings
    for key, value in entries.items() if isinstance(entries, dict) else ():
        if path and str(key).isdecimal():
            check_keys(value, section, f"{path}{key}.")
        elif key in section.model_fields:
            for inner in set(sections_in(section.model_fields[key].annotation)):
                check_keys(value, inner, f"{path}{key}.")
        else:
            place = f"{path[:-1]} has" if path else "There is"
            raise ConfigError(f"{place} an {unknown_name('option', key, section.model_fields)}")
