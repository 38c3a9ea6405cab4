"""What each package's pyproject.toml declares."""

import sys
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ROOT = Path(__file__).parents[2]
PACKAGES = ROOT / "packages"


class Project(NamedTuple):
    name: str
    source: Path
    needs: list[Requirement]
    extras: dict[str, list[Requirement]]


def read_project(path):
    table = tomllib.loads(path.read_text(encoding="utf-8"))["project"]
    source = next(path.parent.glob("src/*/__init__.py")).parent
    extras = {
        name: [*map(Requirement, each)] for name, each in table.get("optional-dependencies", {}).items()
    }
    return Project(table["name"], source, [*map(Requirement, table["dependencies"])], extras)


PROJECTS = [read_project(path) for path in sorted(PACKAGES.glob("*/pyproject.toml"))]
