"""The size of an image: a side, or [height, width] in options and WIDTHxHEIGHT where it is typed."""

import re
from collections.abc import Sequence
from numbers import Integral
from typing import Any

from diffusion_core.errors import ConfigError

ImageSize = int | list[int]

SMALLEST_SIDE, LARGEST_SIDE = 8, 4096


def read_size(size: Any) -> ImageSize:
    """From a side, (height, width), or text such as "64" or "96x64". A square comes back as its side."""
    both = size if isinstance(size, list | tuple) else [size]
    if isinstance(size, str) and re.fullmatch(r"\s*\d{1,9}\s*([xX\u00d7]\s*\d{1,9}\s*)?", size):
        both = [int(side) for side in reversed(re.findall(r"\d+", size))]
    allowed = range(SMALLEST_SIDE, LARGEST_SIDE + 1)
    if len(both) not in (1, 2) or not all(isinstance(side, Integral) and side in allowed for side in both):
        raise ConfigError(
            f"image_size is {size!r:.60}, but should be an integer from {SMALLEST_SIDE} to {LARGEST_SIDE}, "
            "or two of them as WIDTHxHEIGHT, such as 96x64."
        )
    return compact([int(side) for side in both])


def compact(size: Sequence[int]) -> ImageSize:
    return size[0] if size[0] == size[-1] else list(size)


def sides(size: int | Sequence[int]) -> tuple[int, int]:
    """Height and width."""
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def shown(size: int | Sequence[int]) -> str:
    height, width = sides(size)
    return f"{width}x{height}"
