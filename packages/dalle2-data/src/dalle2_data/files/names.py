"""What a path or URL says, without a look at the file."""

import mimetypes
import os
import re
from pathlib import Path

LITTER = frozenset({"Thumbs.db", "desktop.ini", "lost+found", "__MACOSX", "@eaDir", "$RECYCLE.BIN"})
# Programs, arrays, and what cameras and training tools leave beside images.
NOT_TEXT = frozenset(
    {"py", "pyc", "ipynb", "sh", "js", "npy", "npz", "pt", "pth", "safetensors", "aae", "thm", "lrv"}
)
OTHER_MEDIA = frozenset({"webp", "avif", "jfif", "hif", "ogg", "flac", "mkv", "m4a", "m4v"})
NOTICE = re.compile(r"(?i)readme.*|(licen[cs]es?|copying|changelog)(\.\w+)?")


def is_pipe(url: str) -> bool:
    return url.startswith("pipe:")


def is_local(url: str) -> bool:
    return "://" not in url and not is_pipe(url)


def is_web(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def is_shard(url: str) -> bool:
    without_query = url.partition("?")[0] if is_web(url) else url
    return without_query.lower().endswith((".tar", ".tar.gz", ".tgz"))


def as_url(place: str | os.PathLike[str]) -> str:
    """Local paths become absolute, so that no file's name can ever pass for a `pipe:` command."""
    if isinstance(place, str) and not is_local(place.removeprefix("file://")):
        return place if is_pipe(place) else place.rstrip("/")
    path = Path(os.fspath(place).removeprefix("file://")).expanduser()
    return Path(os.path.abspath(path)).as_posix()  # noqa: PTH100 (resolve would follow links)


def base_name(url: str) -> str:
    return url if is_pipe(url) else url.rpartition("/")[2]


def file_number(url: str) -> int | None:
    """The last number in a file's name, padded or not."""
    numbers = re.findall(r"\d+", base_name(url))
    return int(numbers[-1]) if numbers else None


def without_suffix(path: str) -> str:
    return path.rpartition(".")[0]


def extension_of(path: str) -> str:
    return path.rpartition(".")[2].lower()


def is_notice(path: str) -> bool:
    """Whether a file is about the data set as a whole, as a README is."""
    return bool(NOTICE.fullmatch(path.rpartition("/")[2]))


def may_hold_captions(path: str) -> bool:
    kind = mimetypes.types_map.get(f".{extension_of(path)}", "")
    is_media = kind.startswith(("image/", "audio/", "video/")) or extension_of(path) in OTHER_MEDIA
    return not (
        is_media or is_notice(path) or path.endswith("-problems.log") or extension_of(path) in NOT_TEXT
    )


def is_parquet(url: str) -> bool:
    return (url.partition("?")[0] if is_web(url) else url).lower().endswith(".parquet")


def is_litter(name: str) -> bool:
    """Whether a file or folder is hidden, or one that operating systems and tools leave behind."""
    return name.startswith((".", "~$")) or name in LITTER


def natural_order(name: str) -> list[str | int]:
    """A sort key under which 2 comes before 10."""
    return [int(piece) if i % 2 else piece for i, piece in enumerate(re.split(r"(\d+)", name))]
