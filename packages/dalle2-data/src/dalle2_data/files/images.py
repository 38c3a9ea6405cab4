"""From an image file, however it was saved, to pixels of one size."""

import io
import math
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from diffusion_core.errors import InputError
from diffusion_core.files import PathLike

from ..problems import BadSample

if TYPE_CHECKING:
    from torch import Tensor

MAX_PIXELS = 120_000_000
EXTENSIONS = frozenset({"jpg", "jpeg", "jpe", "jfif", "png", "webp", "bmp", "tif", "tiff", "gif", "avif"})
UNSUPPORTED_EXTENSIONS = frozenset({"heic", "heif", "jxl", "svg", "psd", "dng", "cr2", "nef", "arw"})
# Pillow's other formats are not allowed, because it hands some of them to external programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF")
FORMAT_NAMES = "JPEG, PNG, WebP, AVIF, BMP, TIFF or GIF"
MODES = {1: "L", 3: "RGB", 4: "RGBA"}
SIDEWAYS = (5, 6, 7, 8)

ImageSize = int | tuple[int, int]
ImageData = str | bytes | Image.Image


@dataclass(frozen=True)
class Frame:
    """The shape that images are brought to."""

    channels: int
    height: int
    width: int

    @classmethod
    def of(cls, image_size: ImageSize, channels: int) -> "Frame":
        sides = (image_size, image_size) if isinstance(image_size, int) else tuple(image_size)
        if len(sides) != 2 or min(sides) < 1:
            raise InputError(f"image_size is {image_size!r}. Give a positive number, or (height, width).")
        if channels not in MODES:
            raise InputError(f"channels is {channels!r}. Choose 1 (grey), 3 (RGB) or 4 (RGBA).")
        return cls(channels, *sides)


class Crop(NamedTuple):
    area: float = 1
    """As a share of the largest crop of this shape."""
    ratio: float = 1
    """Width over height, relative to the frame's."""
    x: float = 0.5
    y: float = 0.5
    """From 0 at the left or top edge to 1 at the other."""


CENTRE = Crop()


def is_image_name(name: str) -> bool:
    return "." in name and name.rpartition(".")[2].lower() in EXTENSIONS


def decode(file: ImageData, channels: int = 3, needed_side: int | None = None) -> Image.Image:
    """The upright image. With `needed_side`, a large JPEG may arrive reduced, to no less than twice that.

    `info["full_size"]` is the upright (height, width) in the file.
    """
    if isinstance(file, Image.Image):
        converted = _convert(ImageOps.exif_transpose(file), MODES[channels])
        converted.info["full_size"] = (converted.height, converted.width)
        return converted
    try:
        # Given a path, Pillow maps the file into memory, and then scrambles a rotated TIFF.
        with io.BytesIO(file) if isinstance(file, bytes) else open(file, "rb") as content:  # noqa: PTH123
            image = Image.open(content, formats=FORMATS)
            width, height = image.size
            if width * height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if needed_side:
                image.draft(None, (2 * needed_side, 2 * needed_side))
            orientation = _orientation(image)
            image.load()
            if orientation != 1:
                ImageOps.exif_transpose(image, in_place=True)
            converted = _convert(image, MODES[channels])
    except Image.DecompressionBombError:
        raise BadSample(f"has more than {MAX_PIXELS:,} pixels; shrink it") from None
    except UnidentifiedImageError:
        raise BadSample(f"is not a {FORMAT_NAMES} picture") from None
    except Exception as error:  # Pillow's decoders raise many kinds on damaged files.
        raise BadSample(f"is unreadable ({error})") from None
    if image.format == "TIFF":  # Pillow turns these itself, and reports the upright size.
        orientation = 1
    converted.info["full_size"] = (width, height) if orientation in SIDEWAYS else (height, width)
    return converted


def encode_png(image: Image.Image) -> bytes:
    content = io.BytesIO()
    image.save(content, "PNG", compress_level=1)
    return content.getvalue()


def open_image(path: PathLike, channels: int = 3, needed_side: int | None = None) -> Image.Image:
    """Decode a file that the user named. Unlike a sample, a bad one is an error."""
    try:
        return decode(os.fspath(path), channels, needed_side)
    except BadSample as error:
        raise InputError(f"{path} {error}. Give another picture.") from None


def read_picture(path: PathLike, image_size: ImageSize | None = None, channels: int = 3) -> "Tensor":
    """One file as floats in [0, 1], shaped (channels, height, width), prepared as training images are."""
    import torch

    frame = Frame.of(1 if image_size is None else image_size, channels)
    image = open_image(path, channels, None if image_size is None else max(frame.height, frame.width))
    return torch.tensor(channels_first(image) if image_size is None else fit(image, frame)) / 255


def load_pixels(file: ImageData, frame: Frame, crop: Crop = CENTRE) -> np.ndarray:
    needed_side = math.ceil(max(frame.height, frame.width) / math.sqrt(crop.area))
    return fit(decode(file, frame.channels, needed_side), frame, crop)


def fit(image: Image.Image, frame: Frame, crop: Crop = CENTRE) -> np.ndarray:
    """uint8 (channels, height, width): cropped to the frame's shape, and resized with antialiasing."""
    aspect = crop.ratio * frame.width / frame.height
    width = min(image.width, image.height * aspect) * math.sqrt(crop.area)
    height = min(image.height, width / aspect)
    # Whole-pixel corners, so that an image that needs only a crop is not blurred.
    left, top = math.floor((image.width - width) * crop.x), math.floor((image.height - height) * crop.y)
    box = (left, top, min(left + width, image.width), min(top + height, image.height))
    return channels_first(image.resize((frame.width, frame.height), Image.Resampling.BICUBIC, box))


def channels_first(image: Image.Image) -> np.ndarray:
    return np.ascontiguousarray(np.atleast_3d(np.asarray(image)).transpose(2, 0, 1))


def _orientation(image: Image.Image) -> int:
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError):  # Damaged EXIF data leaves the pixels usable.
        return 1


def _convert(image: Image.Image, mode: str) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":  # Pillow's own conversion clips these to white.
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        levels = (1, 255) if image.mode == "F" else ()  # Floats come in any of the three usual ranges.
        white = next((level for level in levels if values.max() <= level), 65535)
        image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data and mode != "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)
