"""The version stamp on everything stored."""

import re
import sys
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from .errors import CheckpointError
from .files import PathLike, read_json

DISTRIBUTIONS = {
    "diffusion_core": "dalle2-diffusion-core",
    "dalle2_unet": "dalle2-unet",
    "dalle2_prior": "dalle2-prior",
    "dalle2_clip_adapters": "dalle2-clip-adapters",
    "dalle2_data": "dalle2-data",
    "dalle2_train": "dalle2-train",
}


def stamp(format_version: int, *import_names: str) -> dict[str, Any]:
    """The format's version, and the versions of the core and the named packages (of all, by default)."""
    wanted = {"diffusion_core", *(import_names or DISTRIBUTIONS)}
    packages = {DISTRIBUTIONS[name]: installed_version(name) for name in DISTRIBUTIONS if name in wanted}
    return {"format_version": format_version, "packages": {k: v for k, v in packages.items() if v}}


def check_stamp(record: Mapping[str, Any], format_version: int, source: object) -> None:
    """Accept what this or an older release wrote; refuse a newer format or a newer release series."""
    found, packages = record.get("format_version"), record.get("packages", {})
    if not isinstance(found, int) or not isinstance(packages, dict):
        raise CheckpointError(f"{source} has no format version, so we did not write it. Check the path.")
    if found > format_version:
        writers = ", ".join(f"{name} {version}" for name, version in packages.items())
        raise CheckpointError(
            f"{source} has format version {found}, but this release reads up to {format_version}. "
            f"Upgrade to the release that wrote it ({writers})."
        )
    for name, distribution in DISTRIBUTIONS.items():
        written = packages.get(distribution)
        installed = written and installed_version(name)
        if installed and _series(written) > _series(installed):
            raise CheckpointError(
                f"{source} was written by {distribution} {written}, but {installed} is installed. "
                f"Upgrade {distribution} to {written} or newer."
            )


def read_stamped(path: PathLike, format_version: int) -> dict[str, Any]:
    """Read a JSON file that we wrote, unless a newer release did."""
    record = read_json(path)
    check_stamp(record, format_version, path)
    return record


def installed_version(import_name: str) -> str | None:
    """A package's `__version__`. Importing it may import torch, and its metadata goes stale when editable."""
    if version := getattr(sys.modules.get(import_name), "__version__", None):
        return version
    spec = find_spec(import_name)
    source = Path(spec.origin).read_bytes() if spec and spec.origin else b""
    literal = re.search(rb'^__version__ = "([^"]+)"', source, re.MULTILINE)
    return literal[1].decode() if literal else None


def _series(version: object) -> tuple[int, ...]:
    """Major and minor version: a patch release changes nothing that is stored."""
    return tuple(int(number) for number in re.findall(r"\d+", str(version))[:2])
