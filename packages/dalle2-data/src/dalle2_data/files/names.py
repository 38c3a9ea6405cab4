"""What a path or URL says, without a look at the file."""

import os
import re
from pathlib import Path

LITTER = frozenset({"Thumbs.db", "desktop.ini", "lost+found", "__MACOSX", "@eaDir", "$RECYCLE.BIN"})


def is_pipe(url: str) -> bool:
    return url.startswith("pipe:")


def is_local(url: str) -> bool:
    return "://" not in url and not is_pipe(url)


def as_url(place: str | os.PathLike[str]) -> str:
    """Local paths become absolute, so that no file's name can ever pass for a `pipe:` command."""
    if isinstance(place, str) and not is_local(place.removeprefix("file://")):
        return place if is_pipe(place) else place.rstrip("/")
    return Path(os.path.abspath(Path(os.fspath(place).removeprefix("file://")).expanduser())).as_posix()  # noqa: PTH100


def base_name(url: str) -> str:
    return url if is_pipe(url) else url.rpartition("/")[2]


def is_litter(name: str) -> bool:
    """Whether a file or folder is hidden, or one that operating systems and tools leave behind."""
    return name.startswith((".", "~$")) or name in LITTER


def natural_order(name: str) -> list[str | int]:
    """A sort key under which 2 comes before 10."""
    return [int(piece) if i % 2 else piece for i, piece in enumerate(re.split(r"(\d+)", name))]
