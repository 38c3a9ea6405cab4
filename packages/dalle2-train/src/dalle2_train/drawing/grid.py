"""Many pictures as one, each above its caption."""

import math
from collections.abc import Sequence
from functools import cache
from itertools import groupby

from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from diffusion_core.errors import InputError

from .picture_files import to_pil

SMALLEST_SIDE = 128
GAP = 6
FONT_SIZE = 13
LINE_HEIGHT = 16
MOST_LINES = 7


def picture_grid(images: Tensor, captions: Sequence[str] | None, columns: int) -> Image.Image:
    """Lay out (count, channels, height, width) images in [0, 1], with one caption each, row by row.

    Neighbours with the same caption share one label. Small pictures are enlarged by whole pixels.
    """
    captions = [""] * len(images) if captions is None else captions
    if len(captions) != len(images) or not captions or columns < 1:
        raise InputError(
            f"A grid needs pictures, a caption for each and at least one column, but got {len(images)} "
            f"pictures, {len(captions)} captions and {columns} columns."
        )
    zoom = math.ceil(SMALLEST_SIDE / images.shape[-1])
    height, width = (zoom * side for side in images.shape[-2:])
    pictures = [picture.resize((width, height), Image.Resampling.NEAREST) for picture in to_pil(images)]
    starts = range(0, len(pictures), columns)
    rows = [_row(pictures[start : start + columns], captions[start : start + columns]) for start in starts]
    grid = Image.new("RGB", (rows[0].width, GAP + sum(row.height for row in rows)), "white")
    top = GAP
    for row in rows:
        grid.paste(row, (0, top))
        top += row.height
    return grid


def _row(pictures: Sequence[Image.Image], captions: Sequence[str]) -> Image.Image:
    width, height = pictures[0].size
    labels, left = [], GAP
    for caption, sharers in groupby(captions):
        span = len(list(sharers)) * (width + GAP)
        labels.append((left + (span - GAP) / 2, _wrap(caption, span - 2 * GAP)))
        left += span
    most_lines = max(len(lines) for _, lines in labels)
    row = Image.new("RGB", (left, height + GAP + most_lines * LINE_HEIGHT + bool(most_lines) * GAP), "white")
    draw = ImageDraw.Draw(row)
    for column, picture in enumerate(pictures):
        x, rgba = GAP + column * (width + GAP), picture.convert("RGBA")
        draw.rectangle((x - 1, 0, x + width, height), fill="lightgrey")
        row.paste(rgba, (x, 0), rgba)
    for centre, lines in labels:
        for number, line in enumerate(lines):
            draw.text((centre, height + 3 + number * LINE_HEIGHT), line, "black", _font(), anchor="ma")
    return row


def _wrap(caption: str, width: int) -> list[str]:
    """Lines that fit in `width` pixels, broken between words where they can be."""
    rest = " ".join("".join(c if c.isprintable() else " " for c in caption).split())
    lines: list[str] = []
    while rest and len(lines) < MOST_LINES:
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


@cache
def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    # Pillow's own font has few letters beyond ASCII.
    for name in ("DejaVuSans.ttf", "Arial.ttf", "arial.ttf"):
        try:
            return ImageFont.truetype(name, FONT_SIZE)
        except OSError:
            continue
    return ImageFont.load_default(FONT_SIZE)
