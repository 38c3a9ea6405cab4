"""Tensors as PIL images, and grids of images above their captions."""

import math
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from itertools import groupby
from typing import TYPE_CHECKING

from PIL import Image, ImageDraw, ImageFont

from diffusion_core.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

GAP = 6
_SMALLEST_SIDE = 128
_FONT_SIZE, _LINE_HEIGHT = 13, 16
_SYSTEM_FONTS = "DejaVuSans.ttf", "Arial.ttf", "arial.ttf"


def to_pil(images: "Tensor") -> list[Image.Image]:
    """(batch, channels, height, width) in [0, 1], as grey, RGB or RGBA images."""
    channels = images.shape[1]
    if channels not in (1, 3, 4):
        raise InputError(f"images has {channels} channels, but an image should have 1, 3 or 4.")
    pixels = (images.detach().float().clamp(0, 1) * 255).round().byte().permute(0, 2, 3, 1).squeeze(3)
    return [Image.fromarray(each) for each in pixels.cpu().numpy()]


def padded(images: "Tensor", size: tuple[int, int]) -> "Tensor":
    """Centred on a canvas of the shape of `size`, as in training. Around a mask, everything is kept."""
    height, width = images.shape[-2:]
    rows, columns = (
        max(height, round(width * size[0] / size[1])),
        max(width, round(height * size[1] / size[0])),
    )
    canvas = images.new_ones(*images.shape[:-2], rows, columns)
    if images.ndim == 4 and images.shape[1] == 4:
        canvas[:, 3] = 0
    top, left = (rows - height) // 2, (columns - width) // 2
    canvas[..., top : top + height, left : left + width] = images
    return canvas


def enlarged(image: Image.Image) -> Image.Image:
    """A small image grows by whole pixels, so that it looks no smoother than it is."""
    zoom = math.ceil(_SMALLEST_SIDE / image.width)
    return image.resize((zoom * image.width, zoom * image.height), Image.Resampling.NEAREST)


def image_grid(images: "Tensor", captions: Sequence[str] | None, columns: int) -> Image.Image:
    """For (count, channels, height, width) images in [0, 1]."""
    tiles = list(map(enlarged, to_pil(images)))
    return captioned_grid(tiles, captions or [""] * len(tiles), columns)


def captioned_grid(
    images: Sequence[Image.Image], captions: Sequence[str], columns: int, most_lines: int = 7
) -> Image.Image:
    """Row by row, in cells that fit the largest image. Neighbours with the same caption share one label."""
    cell = max(image.width for image in images), max(image.height for image in images)
    cuts = (slice(start, start + columns) for start in range(0, len(images), columns))
    rows = [_row(images[cut], captions[cut], cell, most_lines) for cut in cuts]
    grid = Image.new("RGB", (rows[0].width, GAP + sum(row.height for row in rows)), "white")
    top = GAP
    for row in rows:
        grid.paste(row, (0, top))
        top += row.height
    return grid


def _row(
    images: Sequence[Image.Image], captions: Sequence[str], cell: tuple[int, int], most_lines: int
) -> Image.Image:
    width, height = cell
    labels, left = [], GAP
    for caption, sharers in groupby(captions):
        span = len(list(sharers)) * (width + GAP)
        labels.append((left + (span - GAP) / 2, _wrap(caption, span - 2 * GAP, most_lines)))
        left += span
    line_count = max(len(lines) for _, lines in labels)
    text_height = line_count * _LINE_HEIGHT + GAP if line_count else 0
    row = Image.new("RGB", (left, height + GAP + text_height), "white")
    draw = ImageDraw.Draw(row)
    for column, image in enumerate(images):
        x, y = GAP + column * (width + GAP) + (width - image.width) // 2, height - image.height
        draw.rectangle((x - 1, y, x + image.width, height), fill="lightgrey")
        rgba = image.convert("RGBA")
        row.paste(rgba, (x, y), rgba)
    for centre, lines in labels:
        for number, line in enumerate(lines):
            draw.text((centre, height + 3 + number * _LINE_HEIGHT), line, "black", _font(), anchor="ma")
    return row


def _wrap(caption: str, width: int, most_lines: int) -> list[str]:
    """Lines that fit in `width` pixels, broken between words where they can be."""
    rest = _printable(caption)
    lines: list[str] = []
    while rest and len(lines) < most_lines:
        end = 1
        while end < min(len(rest), width) and _font().getlength(rest[: end + 1]) <= width:
            end += 1
        if end < len(rest) and " " in rest[: end + 1]:
            end = rest.rindex(" ", 0, end + 1)
        lines.append(rest[:end])
        rest = rest[end:].lstrip()
    if rest:
        lines[-1] = lines[-1][:-2] + "..."
    return lines


def _printable(caption: str) -> str:
    # Pillow's own font, which is no file, has few letters beyond ASCII, so accents are dropped.
    if not isinstance(getattr(_font(), "path", None), str):
        caption = "".join(c for c in unicodedata.normalize("NFKD", caption) if not unicodedata.combining(c))
    return " ".join("".join(c if c.isprintable() else " " for c in caption).split())


@cache
def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    for name in _SYSTEM_FONTS:
        with suppress(OSError):
            return ImageFont.truetype(name, _FONT_SIZE)
    return ImageFont.load_default(_FONT_SIZE)
