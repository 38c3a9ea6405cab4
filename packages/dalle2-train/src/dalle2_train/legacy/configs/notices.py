"""Notices of keys that do nothing here. Real configs carry leftovers, which the predecessor ignored."""

import warnings
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Any, ClassVar

from pydantic import model_validator

from diffusion_core.config import Config


def notice(message: str) -> None:
    """Says that a key does not work as it is written. The command collects these, and prints them first."""
    warnings.warn(message, stacklevel=2)


def no_effect(path: str, reason: str) -> None:
    notice(f"{path} has no effect: {reason}.")


def replaced(older: str, newer: str) -> None:
    no_effect(older, f"it is the older form of {newer}, which the config has too")


def without_unknown(section: Mapping[str, Any], known: Collection[str], prefix: str) -> dict[str, Any]:
    for key in section:
        if key not in known:
            nearest = get_close_matches(str(key), known, n=1, cutoff=0.8)
            hint = f"; the nearest is {nearest[0]}" if nearest else ""
            no_effect(f"{prefix}{key!s:.60}", f"there is no such key{hint}")
    return {key: value for key, value in section.items() if key in known}


class Section(Config):
    """A part of a config file. An unknown key gets a notice, and not an error."""

    _prefix: ClassVar[str] = ""

    @model_validator(mode="before")
    @classmethod
    def _drop_unknown_keys(cls, section: Any) -> Any:
        return (
            without_unknown(section, cls.model_fields, cls._prefix) if isinstance(section, dict) else section
        )
