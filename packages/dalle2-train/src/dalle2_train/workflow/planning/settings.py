"""Layers of options as plain nested data, before they are validated: reading, merging and comparing them."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from diffusion_core.errors import ConfigError

from ...stages import SPECS
from ...stages.spec import Settings


def nested(path: str, value: Any) -> Settings:
    """Settings that hold only `value`, at a dotted path."""
    key, dot, rest = path.partition(".")
    return {key: nested(rest, value) if dot else value}


def from_paths(values: Mapping[str, Any]) -> Settings:
    """Settings from dotted paths. `None` is left out."""
    return merged({}, *(nested(path, value) for path, value in values.items() if value is not None))


def lookup(settings: Any, path: str) -> Any:
    """The value at a dotted path, or `None`."""
    for key in path.split("."):
        settings = settings.get(key) if isinstance(settings, dict) else None
    return settings


def trainings(settings: Settings) -> list[Settings]:
    """The `train` options of every stage, to change in place."""
    sections = [lookup(settings, f"{name}.train") for name in SPECS]
    found = [each for section in sections for each in (section if isinstance(section, list) else [section])]
    return [each for each in found if isinstance(each, dict)]


def merged(base: Any, *layers: Any) -> Any:
    """A copy of `base` with each layer on top."""
    result = copy.deepcopy(base)
    for layer in layers:
        if isinstance(layer, Mapping) and isinstance(result, dict):
            result |= {key: merged(result.get(key), value) for key, value in layer.items()}
        elif isinstance(layer, Mapping) and isinstance(result, list):
            result = _merged_entries(result, layer)
        else:
            result = copy.deepcopy(layer)
    return result


def without_replaced(base: Any, final: Any) -> Any:
    """`base` without the options of each network that has another `kind` in `final`."""
    if isinstance(base, list) and isinstance(final, list) and len(base) == len(final):
        return list(map(without_replaced, base, final))
    if not (isinstance(base, dict) and isinstance(final, dict)):
        return base
    if base.get("kind") != final.get("kind"):
        return {}
    return {key: without_replaced(value, final.get(key)) for key, value in base.items()}


def differences(old: Any, new: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    """The dotted path, old value and new value of each option that differs."""
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from differences(old.get(key), new.get(key), f"{path}.{key}" if path else key)
    elif old != new:
        yield path, old, new


def _merged_entries(entries: list[Any], layer: Mapping[Any, Any]) -> list[Any]:
    """A number changes that entry, and a name every entry."""
    for key, value in layer.items():
        if not str(key).isdecimal():
            entries = [merged(entry, {key: value}) for entry in entries]
        elif int(key) < len(entries):
            entries[int(key)] = merged(entries[int(key)], value)
        else:
            raise ConfigError(f"An option names entry {key} of a list of {len(entries)}. Count from 0.")
    return entries
