"""The grid of a data set's pictures that `check` writes. It is marked, so that it replaces only its kind."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from diffusion_core.errors import InputError
from diffusion_core.files import atomic_path

from .images import captioned_grid

_MARK_FIELD, _MARK = "Software", "dalle2-train check"
_COLUMNS, _CAPTION_LINES = 8, 3


def check_replaceable(path: Path) -> None:
    if path.suffix.lower() != ".png":
        raise InputError(f"The contact sheet is a PNG, so --out must end in .png, which {path} does not.")
    if path.exists() and not _is_a_sheet(path):
        raise InputError(f"{path} exists and is not a contact sheet. Choose another name with --out.")


def write_contact_sheet(path: Path, thumbnails: Sequence[Image.Image], labels: Sequence[str]) -> None:
    sheet = captioned_grid(thumbnails, labels[: len(thumbnails)], _COLUMNS, _CAPTION_LINES)
    fields = PngInfo()
    fields.add_text(_MARK_FIELD, _MARK)
    with atomic_path(path) as draft:
        sheet.save(draft, pnginfo=fields)


def _is_a_sheet(path: Path) -> bool:
    try:
        with Image.open(path, formats=["PNG"]) as image:
            return image.info.get(_MARK_FIELD) == _MARK
    except OSError:
        return False
