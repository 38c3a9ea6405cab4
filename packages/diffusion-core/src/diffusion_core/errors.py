"""Errors that a user can fix. Each message names the cause and the remedy."""

import importlib
from collections.abc import Iterable
from difflib import get_close_matches
from types import ModuleType


class InputError(ValueError):
    """An argument, file or folder is not what was expected."""


class ConfigError(InputError):
    """An option is unknown, out of range or in conflict with another."""


class CheckpointError(InputError):
    """Something stored is missing, damaged or incompatible."""


class Cancelled(Exception):
    """A sampling callback returned `False`."""


def unknown_name(kind: str, name: object, known: Iterable[str]) -> str:
    """The message for a misspelt name: it suggests the nearest, or else lists them all."""
    choices = sorted(known)
    nearest = get_close_matches(str(name), choices, n=1)
    remedy = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(choices)}."
    return f"unknown {kind} {name!r}. {remedy}"


def import_extra(module: str, package: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"This needs {error.name}, which is not installed. From a clone of the project, run: "
            f'pip install "./packages/{package}[{extra}]"'
        ) from error
