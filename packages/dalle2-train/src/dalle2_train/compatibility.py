"""The start-up check that the installed sibling packages are releases that this one works with."""

from packaging.specifiers import SpecifierSet

from diffusion_core.errors import InputError
from diffusion_core.versions import DISTRIBUTIONS, installed_version

from . import __version__

# The ranges of pyproject.toml, which a test holds equal: installed metadata goes stale in editable installs.
RANGES = {
    "diffusion_core": ">=0.2,<0.3",
    "dalle2_unet": ">=0.2,<0.3",
    "dalle2_prior": ">=0.2,<0.3",
    "dalle2_clip_adapters": ">=0.2,<0.3",
    "dalle2_data": ">=0.2,<0.3",
}


def check_siblings() -> None:
    """Raises `InputError` for a sibling that is missing or out of range. Imports none of them."""
    for name, allowed in RANGES.items():
        version = installed_version(name)
        if version is None or not SpecifierSet(allowed).contains(version, prereleases=True):
            found = f"{version} is installed" if version else "it is missing"
            raise InputError(
                f"dalle2-train {__version__} needs {DISTRIBUTIONS[name]}{allowed}, but {found}. "
                "Install all packages from one clone of the project: pip install ./packages/*"
            )
