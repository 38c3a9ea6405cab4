"""The labelled sheet of `generate --grid`."""

import math
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from diffusion_core.errors import InputError
from diffusion_core.files import atomic_path

from .images import captioned_grid, enlarged
from .writer import read_settings

MOST_IN_GRID = 400
_GRID_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")
_GRID_COLUMNS, _LARGEST_TILE = 8, 384
_MOST_ROWS = 20  # Of a sweep with a row for each prompt. WebP ends at 16,383 pixels.


def check_grid(path: Path, count: int) -> None:
    if path.suffix.lower() not in _GRID_SUFFIXES or path.is_dir():
        raise InputError(f"--grid is {path}, but should be a file that ends in .png, .jpg or .webp.")
    if count > MOST_IN_GRID:
        raise InputError(f"A grid takes at most {MOST_IN_GRID} images, not {count:,}. Ask for fewer.")


def write_grid(files: Sequence[Path], path: Path, group: int, swept: bool) -> None:
    """A labelled sheet, whose rows hold whole groups of images if they fit."""
    labels, tiles = [], []
    for file in files:
        settings = read_settings(file)
        guidance = f"guidance {settings['cond_scale']:g}" if swept else None
        labels.append(": ".join(filter(None, (guidance, settings.get("prompt")))))
        with Image.open(file) as image:
            image.thumbnail((_LARGEST_TILE, _LARGEST_TILE))
            tiles.append(enlarged(image))
    columns = max(_GRID_COLUMNS, math.isqrt(len(files)))
    if 1 < group <= 2 * columns:
        columns = group * (1 if swept and len(files) <= _MOST_ROWS * group else math.ceil(columns / group))
    with atomic_path(path) as draft:
        captioned_grid(tiles, labels, columns, most_lines=4).save(
            draft, Image.registered_extensions()[path.suffix.lower()]
        )
