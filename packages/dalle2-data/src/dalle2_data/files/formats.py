"""From the bytes of an image file to an upright image, in the mode and the colours that it stores."""

import io
import re
import struct
import sys

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from diffusion_core.errors import InputError, import_extra

from ..problems import BadSample
from .colours import from_floats, from_integers, to_srgb
from .svg import draw_svg, is_svg

MAX_PIXELS = 120_000_000
# Pillow's other formats are not allowed, because it hands some of them to external programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF")
SIDEWAYS = (5, 6, 7, 8)
SVG_SIDE, MAX_SVG_SIDE = 1024, 4096
HEIF_START = re.compile(rb"....ftyp(hei[cmsx]|hev[cmsx]|mif1|msf1)", re.DOTALL)
JPEG_START, JPEG_END = b"\xff\xd8", b"\xff\xd9"
JPEG_SCAN = re.compile(rb"\xff\xda\x00.([\x01-\x04])", re.DOTALL)
PNG_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
CUT_SHORT = "is cut short, as by an unfinished download; fetch it again"


def load(content: bytes, needed_side: int | None = None) -> Image.Image:
    """As Pillow reads it. `info["full_size"]` is the upright (height, width) in the file."""
    return _upright(_open(content), needed_side)


def load_as_shown(content: bytes, needed_side: int | None, notes: list[str]) -> Image.Image:
    """As a viewer shows it. `notes` gains whatever had to be guessed or left out."""
    if is_svg(content):
        side = min(4 * max(needed_side, 64), MAX_SVG_SIDE) if needed_side else SVG_SIDE
        image = load(draw_svg(content, side, notes))
        image.info["full_size"] = tuple(max(1, round(each * SVG_SIDE / side)) for each in image.size[::-1])
        image.format = "SVG"
        return image
    if content.startswith(JPEG_START) and content.endswith(bytes(64)):
        content = content.rstrip(b"\0")  # Downloaders reserve space with zeros, which decode without error.
    try:
        image = load(content, needed_side)
    except (OSError, ValueError, SyntaxError, RuntimeError) as error:
        if HEIF_START.match(content) and b"avif" not in content[:64]:
            image = _upright(_open_heif(content), needed_side)
        else:
            content = _mended(content, error)
            image = load(content, needed_side)
    shown = in_srgb(_with_low_bytes(image, content, notes), notes, image.info.get("icc_profile"))
    shown.format, shown.info["full_size"] = image.format, image.info["full_size"]
    return shown


def in_srgb(image: Image.Image, notes: list[str], profile: bytes | None) -> Image.Image:
    if image.mode.startswith("I"):
        is_packed = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample) == (12,)
        image = from_integers(
            np.asarray(image).astype(np.int32, copy=False), notes, 12 if is_packed else None
        )
    elif image.mode == "F":
        image = from_floats(np.asarray(image), notes)
    return to_srgb(image, profile, notes)


def _open(content: bytes) -> ImageFile.ImageFile:
    return Image.open(io.BytesIO(content), formats=FORMATS)


def _open_heif(content: bytes) -> ImageFile.ImageFile:
    """Without registering the plugin, which would change Pillow for the whole process."""
    try:
        return import_extra("pillow_heif", "dalle2-data", "heic").HeifImageFile(io.BytesIO(content))
    except InputError as error:
        raise BadSample(f"is a HEIC picture. {error}") from None


def _upright(image: ImageFile.ImageFile, needed_side: int | None) -> Image.Image:
    width, height = image.size
    if width * height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if needed_side:
        image.draft(None, (2 * needed_side, 2 * needed_side))
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError):  # Damaged EXIF data leaves the pixels usable.
        orientation = 1
    image.load()
    if orientation != 1:
        ImageOps.exif_transpose(image, in_place=True)
    is_sideways = orientation in SIDEWAYS and image.format != "TIFF"  # Pillow reports a TIFF's upright size.
    image.info["full_size"] = (width, height) if is_sideways else (height, width)
    return image


def _mended(content: bytes, error: Exception) -> bytes:
    """Pillow can forgive these faults too, but only for the whole process, and with cut files among them."""
    if "MAX_TEXT" in str(error):
        return _without_text(content)
    if isinstance(error, UnidentifiedImageError) or "truncated" not in str(error).lower():
        raise error
    if content.startswith(JPEG_START) and _is_whole_jpeg(content):
        return content + JPEG_END
    raise BadSample(CUT_SHORT)


def _is_whole_jpeg(content: bytes) -> bool:
    """libjpeg makes up what is missing. Nothing is, if it makes no difference which bytes follow."""
    content = content.removesuffix(JPEG_END[:1])
    noise = np.random.default_rng(0).bytes(256).replace(b"\xff", b"")
    more = b"".join(noise + bytes([0xFF, restart]) for restart in range(0xD0, 0xD8))
    try:
        image, other = load(content + JPEG_END), load(content + more + JPEG_END)
    except OSError:
        return False
    return image.tobytes() == other.tobytes() and _finished_coefficients(content) >= 64 * len(image.mode)


def _finished_coefficients(jpeg: bytes) -> int:
    """A progressive file may end between two of its scans. Each block has 64 for each channel."""
    count = 0
    for scan in JPEG_SCAN.finditer(jpeg, jpeg.rfind(JPEG_START)):  # A thumbnail comes earlier.
        channels = ord(scan[1])
        first, last, bits = struct.unpack_from("3B", jpeg, scan.end() + 2 * channels)
        count += channels * (last - first + 1) * (bits % 16 == 0)
    return count


def _without_text(png: bytes) -> bytes:
    kept, start = bytearray(png[:8]), 8
    while start < len(png):
        end = start + 12 + int.from_bytes(png[start : start + 4], "big")
        if png[start + 4 : start + 8] not in PNG_TEXT_CHUNKS:
            kept += png[start:end]
        start = end
    return bytes(kept)


def _with_low_bytes(image: Image.Image, content: bytes, notes: list[str]) -> Image.Image:
    """Of 16-bit colour Pillow keeps the high bytes, which are nearly black if a sensor fills only 12 bits."""
    if image.mode != "RGB" or image.format not in ("PNG", "TIFF"):
        return image
    if image.format == "PNG" and content[24] != 16:
        return image
    low = _open(content)
    tiles = [tile._replace(args=_in_other_byte_order(tile.args)) for tile in low.tile]
    if tiles == low.tile or np.asarray(image).max() >= 64:
        return image
    low.tile = tiles
    return from_integers(np.asarray(image, np.int32) << 8 | np.asarray(_upright(low, None)), notes)


def _in_other_byte_order(args: tuple | str | None) -> tuple | str | None:
    """A decoder's arguments begin with a raw mode, such as RGB;16B."""
    if isinstance(args, tuple):
        return (_in_other_byte_order(args[0]), *args[1:])
    others = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
    return args and re.sub(r"(?<=;16)[BLN]$", lambda order: others[order[0]], args)
