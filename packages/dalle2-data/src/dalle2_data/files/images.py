"""From an image file, however it was saved, to pixels of one size."""

import io
import math
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple, get_args

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from diffusion_core.errors import InputError, unknown_name
from diffusion_core.files import PathLike

from ..problems import BadSample
from .colours import convert
from .formats import FORMATS as FORMATS
from .formats import MAX_PIXELS, in_srgb, load, load_as_shown
from .storage import Denied, read_file

if TYPE_CHECKING:
    from torch import Tensor

Fit = Literal["crop", "pad"]
Rules = Literal[1, 2]
"""How files are read. A run keeps the rules that it began with, and those of version 0.1 are 1."""
RULES: Rules = 2

FIRST_EXTENSIONS = frozenset(
    {"jpg", "jpeg", "jpe", "jfif", "png", "webp", "bmp", "tif", "tiff", "gif", "avif"}
)
EXTENSIONS = FIRST_EXTENSIONS | {"heic", "heif", "hif", "svg"}
UNSUPPORTED_EXTENSIONS = frozenset({"jxl", "psd", "dng", "cr2", "cr3", "nef", "arw", "raf", "orf", "svgz"})
FORMAT_NAMES = "JPEG, PNG, WebP, AVIF, HEIC, SVG, BMP, TIFF or GIF"
MAX_FILE_BYTES = 1 << 30
MODES = {1: "L", 3: "RGB", 4: "RGBA"}
PADDING: dict[str, int | tuple[int, ...]] = {"L": 255, "RGB": (255, 255, 255), "RGBA": (255, 255, 255, 0)}

ImageSize = int | tuple[int, int]
ImageData = str | bytes | Image.Image


@dataclass(frozen=True)
class Frame:
    """The shape that images are brought to."""

    channels: int
    height: int
    width: int
    fit: Fit = "crop"
    resample: Image.Resampling = Image.Resampling.BICUBIC

    @classmethod
    def of(
        cls, image_size: ImageSize, channels: int, fit: Fit = "crop", interpolation: str = "bicubic"
    ) -> "Frame":
        sides = (image_size, image_size) if isinstance(image_size, int) else tuple(image_size)
        if len(sides) != 2 or min(sides) < 1:
            raise InputError(f"image_size is {image_size!r}. Give a positive number, or (height, width).")
        if channels not in MODES:
            raise InputError(f"channels is {channels!r}. Choose 1 (grey), 3 (RGB) or 4 (RGBA).")
        if fit not in get_args(Fit):
            raise InputError(unknown_name("fit", fit, get_args(Fit)))
        return cls(channels, sides[0], sides[1], fit, Image.Resampling[interpolation.upper()])

    def mismatch(self, height: int, width: int) -> float:
        """The share of such an image that cropping loses, which is also the share that padding adds."""
        ratio = (width / height) / (self.width / self.height)
        return 1 - min(ratio, 1 / ratio)


class Crop(NamedTuple):
    area: float = 1
    """As a share of the largest crop of this shape."""
    ratio: float = 1
    """Width over height, relative to the frame's."""
    x: float = 0.5
    y: float = 0.5
    """From 0 at the left or top edge to 1 at the other."""


CENTRE = Crop()


def extensions(rules: Rules = RULES) -> frozenset[str]:
    return FIRST_EXTENSIONS if rules == 1 else EXTENSIONS


def unsupported_extensions(rules: Rules = RULES) -> frozenset[str]:
    return UNSUPPORTED_EXTENSIONS | (EXTENSIONS - extensions(rules))


def is_image_name(name: str, rules: Rules = RULES) -> bool:
    return "." in name and name.rpartition(".")[2].lower() in extensions(rules)


def decode(
    file: ImageData, channels: int = 3, needed_side: int | None = None, rules: Rules = RULES
) -> Image.Image:
    """The upright sRGB image. With `needed_side`, a large one may arrive reduced, to no less than twice that.

    Its `info` has `full_size`, the upright (height, width) in the file, the file's `format`, and `notes`
    on what was guessed. Bad content raises `BadSample`, but a read that fails raises `InputError`.
    """
    notes: list[str] = []
    if isinstance(file, Image.Image):
        image = in_srgb(ImageOps.exif_transpose(file), notes, file.info.get("icc_profile"))
        image.info["full_size"] = (image.height, image.width)
        return _finished(image, channels, notes)
    content = file if isinstance(file, bytes) else _content(file, rules)
    try:
        image = load(content, needed_side) if rules == 1 else load_as_shown(content, needed_side, notes)
        return _finished(image, channels, notes)
    except (BadSample, InputError):
        raise
    except MemoryError:  # It says nothing about the file.
        raise InputError("Ran out of memory while decoding a picture. Use fewer workers.") from None
    except Image.DecompressionBombError:
        raise BadSample(f"has more than {MAX_PIXELS:,} pixels; shrink it") from None
    except UnidentifiedImageError:
        names = FORMAT_NAMES.replace("HEIC, SVG, ", "") if rules == 1 else FORMAT_NAMES
        raise BadSample(f"is not a {names} picture" if content else "is empty") from None
    except Exception as error:  # Pillow's decoders raise many kinds on damaged files.
        raise BadSample(f"is unreadable ({error})") from None


def _content(path: str, rules: Rules) -> bytes:
    if rules > 1:
        return read_file(path, MAX_FILE_BYTES)
    if os.path.islink(path) and not os.path.exists(path):  # noqa: PTH110, PTH114
        raise BadSample("is a link to nothing")
    try:
        return read_file(path)
    except Denied:
        raise BadSample("may not be read") from None


def _finished(image: Image.Image, channels: int, notes: list[str]) -> Image.Image:
    converted = convert(image, MODES[channels])
    # The old profile and orientation no longer describe it.
    converted.info = {"full_size": image.info["full_size"], "format": image.format, "notes": notes}
    return converted


def encode_png(image: Image.Image) -> bytes:
    content = io.BytesIO()
    image.save(content, "PNG", compress_level=1)
    return content.getvalue()


def open_image(path: PathLike, channels: int = 3, needed_side: int | None = None) -> Image.Image:
    """Decode a file that the user named. Unlike a sample, a bad one is an error."""
    try:
        return decode(read_file(os.fspath(path), MAX_FILE_BYTES, was_listed=False), channels, needed_side)
    except BadSample as error:
        raise InputError(f"{path} {error}. Give another picture.") from None


def read_picture(
    path: PathLike, image_size: ImageSize | None = None, channels: int = 3, *, fit: Fit = "crop"
) -> "Tensor":
    """One file as floats in [0, 1], shaped (channels, height, width), prepared as training images are."""
    import torch

    frame = Frame.of(1 if image_size is None else image_size, channels, fit)
    image = open_image(path, channels, None if image_size is None else max(frame.height, frame.width))
    return torch.tensor(channels_first(image if image_size is None else framed(image, frame))) / 255


def load_pixels(file: ImageData, frame: Frame, crop: Crop = CENTRE, rules: Rules = RULES) -> np.ndarray:
    needed_side = math.ceil(max(frame.height, frame.width) / math.sqrt(crop.area))
    return fit(decode(file, frame.channels, needed_side, rules), frame, crop)


def fit(image: Image.Image, frame: Frame, crop: Crop = CENTRE) -> np.ndarray:
    """uint8 (channels, height, width)."""
    return channels_first(framed(image, frame, crop))


def framed(image: Image.Image, frame: Frame, crop: Crop = CENTRE) -> Image.Image:
    """Cropped or padded to the frame's shape, and resized with antialiasing."""
    if frame.fit == "pad":  # A random crop is then taken from the padded image.
        zoom = 1 / math.sqrt(crop.area)
        image = _padded(image, round(frame.width * zoom), round(frame.height * zoom), frame.resample)
    aspect = crop.ratio * frame.width / frame.height
    width = min(image.width, image.height * aspect) * math.sqrt(crop.area)
    height = min(image.height, width / aspect)
    # Whole-pixel corners, so that an image that needs only a crop is not blurred.
    left, top = math.floor((image.width - width) * crop.x), math.floor((image.height - height) * crop.y)
    box = (left, top, min(left + width, image.width), min(top + height, image.height))
    if (frame.width, frame.height) == image.size == box[2:] and not (left or top):
        return image  # Pillow would copy it.
    return image.resize((frame.width, frame.height), frame.resample, box)


def _padded(image: Image.Image, width: int, height: int, resample: Image.Resampling) -> Image.Image:
    """`ImageOps.pad` would shrink a very thin image to nothing."""
    scale = min(width / image.width, height / image.height)
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    canvas = Image.new(image.mode, (width, height), PADDING[image.mode])
    canvas.paste(image.resize(size, resample), ((width - size[0]) // 2, (height - size[1]) // 2))
    return canvas


def channels_first(image: Image.Image) -> np.ndarray:
    return np.ascontiguousarray(np.atleast_3d(np.asarray(image)).transpose(2, 0, 1))
