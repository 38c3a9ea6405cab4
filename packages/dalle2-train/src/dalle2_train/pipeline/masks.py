"""Inpainting an image file: what the model sees of it and of its mask, and putting the result back."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from dalle2_data.files.images import PADDING, Frame, fit, framed, open_image
from diffusion_core.errors import InputError

_REMEDY = "Make the part to inpaint white on black, or transparent."
_WITH_SURROUNDINGS = 1.5  # The window spans this many times the hole, as far as the image does.
Box = tuple[int, int, int, int]  # Left, top, right and bottom.


class Inpainted:
    """`pixels` and `keep` are the arguments of `DALLE2.inpaint`, each with a batch of one.

    With `keep_size` the model sees a window around the hole. Otherwise it sees what training would.
    """

    def __init__(self, image: Path, mask: Path, frame: Frame, keep_size: bool) -> None:
        given = open_image(image, frame.channels, None if keep_size else max(frame.height, frame.width))
        height, width = given.info["full_size"]
        hole, seen, self.window = _read_hole(mask, width, height), given, None
        if keep_size:
            self.hole = hole.resize(seen.size, Image.Resampling.NEAREST)
            if (bounds := self.hole.getbbox()) is None:
                raise InputError(f"The mask {mask} marks nothing. {_REMEDY}")
            self.window = _window(seen.size, bounds, frame)
            seen = Image.new(seen.mode, _size(self.window), PADDING[seen.mode])
            seen.paste(given, (-self.window[0], -self.window[1]))
            whole = open_image(image, channels=4)  # With any colours or transparency that the model lacks.
            self.whole = whole if whole.getchannel("A").getextrema() != (255, 255) else whole.convert("RGB")
            # However thin the hole, each of the model's pixels that it touches is drawn anew.
            touched = self.hole.crop(self.window).convert("F")
            kept = np.asarray(touched.resize((frame.width, frame.height), Image.Resampling.BOX)) == 0
        else:
            # A pixel partly in the hole is inpainted, so that no rim of the old content stays.
            kept = np.asarray(framed(ImageOps.invert(hole), replace(frame, channels=1))) > 0.9 * 255
        if kept.all() or not kept.any():
            part = "the image" if keep_size else "the image's middle, which the model sees"
            raise InputError(
                f"The mask {mask} marks {'nothing' if kept.all() else 'all'} of {part}. {_REMEDY}"
            )
        self.pixels: Tensor = torch.tensor(fit(seen, frame))[None] / 255
        self.keep: Tensor = torch.tensor(kept)[None]

    def finished(self, drawn: Image.Image) -> Image.Image:
        """With `keep_size`, the whole image, of which only the hole's pixels change."""
        if self.window is None:
            return drawn
        filling = self.whole.copy()
        filling.paste(drawn.resize(_size(self.window), Image.Resampling.BICUBIC), self.window[:2])
        return Image.composite(filling, self.whole, self.hole)


def _read_hole(path: Path, width: int, height: int) -> Image.Image:
    """White where the file is transparent or, if it has no transparency, bright."""
    mask = open_image(path, channels=4)
    if abs(mask.width * height / (mask.height * width) - 1) > 0.02:
        raise InputError(
            f"The mask {path} is {mask.width} by {mask.height} pixels, but should have the shape of its "
            f"image, {width} by {height}."
        )
    alpha, grey = np.asarray(mask.getchannel("A")), np.asarray(mask.convert("L"))
    return Image.fromarray(alpha < 128 if (alpha < 128).any() else grey >= 128).convert("L")


def _window(size: tuple[int, int], hole: Box, frame: Frame) -> Box:
    """A box of the model's shape: the image's largest crop, or more where the hole or `fit` asks for it."""
    shape = frame.width, frame.height
    scales = [side / own for side, own in zip(size, shape, strict=True)]
    needed = [_WITH_SURROUNDINGS * (hole[axis + 2] - hole[axis]) / shape[axis] for axis in (0, 1)]
    scale = max(scales) if frame.fit == "pad" else min(max(scales), max(min(scales), *needed))
    starts, ends = [], []
    for axis, side in enumerate(size):
        length = round(shape[axis] * scale)
        around_hole = min(max((hole[axis] + hole[axis + 2] - length) // 2, 0), side - length)
        starts.append(around_hole if length <= side else (side - length) // 2)
        ends.append(starts[-1] + length)
    return starts[0], starts[1], ends[0], ends[1]


def _size(box: Box) -> tuple[int, int]:
    return box[2] - box[0], box[3] - box[1]
