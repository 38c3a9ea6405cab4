"""From a picture file, however it was saved, to pixels of one size."""

import io
import math
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from diffusion_core.errors import InputError
from diffusion_core.files import PathLike

from ..config import Augmentation
from ..problems import BadSample

if TYPE_CHECKING:
    from torch import Tensor

MAX_PIXELS = 120_000_000
EXTENSIONS = frozenset({"jpg", "jpeg", "jpe", "jfif", "png", "webp", "bmp", "tif", "tiff", "gif", "avif"})
UNSUPPORTED_EXTENSIONS = frozenset({"heic", "heif", "jxl", "svg", "psd", "dng", "cr2", "nef", "arw"})
# Pillow knows more, among them formats that it hands to outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF")
MODES = {1: "L", 3: "RGB", 4: "RGBA"}
SIDEWAYS = (5, 6, 7, 8)

ImageSize = int | tuple[int, int]


@dataclass(frozen=True)
class Frame:
    """The shape that pictures are brought to."""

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


def decode(file: str | bytes, channels: int = 3, needed_side: int | None = None) -> Image.Image:
    """The upright picture. With `needed_side`, a large JPEG may arrive reduced, to no less than twice that.

    `info["full_size"]` is the upright (height, width) in the file.
    """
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
        raise BadSample("is not a JPEG, PNG, WebP, AVIF, BMP, TIFF or GIF picture") from None
    except Exception as error:  # Pillow's decoders raise many kinds on damaged files.
        raise BadSample(f"is unreadable ({error})") from None
    if image.format == "TIFF":  # Pillow turns these itself, and reports the upright size.
        orientation = 1
    converted.info["full_size"] = (width, height) if orientation in SIDEWAYS else (height, width)
    return converted


def open_picture(path: PathLike, channels: int = 3, needed_side: int | None = None) -> Image.Image:
    """`decode`, for a file that the user named, and which cannot be skipped."""
    try:
        return decode(os.fspath(path), channels, needed_side)
    except BadSample as error:
        raise InputError(f"{path} {error}. Give another picture.") from None


def read_picture(path: PathLike, image_size: ImageSize | None = None, channels: int = 3) -> "Tensor":
    """One file as floats in [0, 1], shaped (channels, height, width), prepared as training pictures are."""
    import torch

    frame = Frame.of(image_size or 1, channels)
    image = open_picture(path, channels, max(frame.height, frame.width) if image_size else None)
    return torch.tensor(fit(image, frame if image_size else Frame(channels, image.height, image.width))) / 255


def load_pixels(
    file: str | bytes, frame: Frame, augmentation: Augmentation | None = None, draws: np.ndarray | None = None
) -> np.ndarray:
    """uint8 (channels, height, width): the centre, or the augmentation's crop given four uniform `draws`."""
    side = max(frame.height, frame.width)
    if augmentation is None or augmentation.crop_scale is None or draws is None:
        return fit(decode(file, frame.channels, side), frame)
    (least, most), (narrow, wide) = augmentation.crop_scale, augmentation.crop_ratio
    area, ratio = least + (most - least) * draws[0], narrow * (wide / narrow) ** draws[1]
    image = decode(file, frame.channels, math.ceil(side / math.sqrt(area)))
    return fit(image, frame, area, ratio, (draws[2], draws[3]))


def fit(
    image: Image.Image,
    frame: Frame,
    area: float = 1,
    ratio: float = 1,
    place: tuple[float, float] = (0.5, 0.5),
) -> np.ndarray:
    """Crop to the frame's shape and resize with antialiasing."""
    aspect = ratio * frame.width / frame.height
    width = min(image.width, image.height * aspect) * math.sqrt(area)
    height = min(image.height, width / aspect)
    left, top = (image.width - width) * place[0], (image.height - height) * place[1]
    # Whole-pixel corners, so that a picture that needs only a crop is not blurred.
    left, top = math.floor(left), math.floor(top)
    box = (left, top, min(left + width, image.width), min(top + height, image.height))
    resized = image.resize((frame.width, frame.height), Image.Resampling.BICUBIC, box)
    return np.ascontiguousarray(np.atleast_3d(np.asarray(resized)).transpose(2, 0, 1))


def _orientation(image: Image.Image) -> int:
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError):  # Damaged EXIF data leaves the pixels usable.
        return 1


def _convert(image: Image.Image, mode: str) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":  # Pillow's own conversion clips these to white.
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        white = 65535 if image.mode != "F" or values.max() > 255 else 255 if values.max() > 1 else 1
        image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data and mode != "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)
