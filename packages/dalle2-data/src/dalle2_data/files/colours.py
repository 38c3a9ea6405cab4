"""From the values that a file stores to 8-bit sRGB."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

# Sensors fill only the low bits of 16-bit files.
DEPTHS = (8, 10, 12, 14, 16, 24, 32)
OVERSHOOT = 2
PROFILE_MODES = {"L": "L", "LA": "L", "RGB": "RGB", "RGBA": "RGB", "P": "RGB", "PA": "RGB", "CMYK": "CMYK"}


def convert(image: Image.Image, mode: str) -> Image.Image:
    """Into `mode`, on white unless that has transparency."""
    if image.mode.startswith("I") or image.mode == "F":  # Pillow's own conversion clips these to white.
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        levels = (1, 255) if image.mode == "F" else ()  # Floats come in any of the three usual ranges.
        image = _scaled(values, next((level for level in levels if values.max() <= level), 65535))
    if image.has_transparency_data and mode != "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def from_integers(values: np.ndarray, notes: list[str], depth: int | None = None) -> Image.Image:
    """Unless the file states its `depth`, that is the least that holds the brightest value."""
    if depth is None:
        is_widened = not (values % 257).any() or not (values % 256).any()  # From 8 bits, however dark.
        largest = max(int(values.max()), 65535 * is_widened)
        depth = next(bits for bits in DEPTHS if largest < 1 << bits)
        if depth < 16:
            notes.append(f"uses only the low bits of its 16, so it is stretched to white (from {depth} bits)")
    return _scaled(values.astype(np.float32), (1 << depth) - 1)


def from_floats(values: np.ndarray, notes: list[str]) -> Image.Image:
    """Filters and highlights leave some values above a white of 1 or 255. Larger ones are a sensor's."""
    values = np.nan_to_num(values, posinf=0).clip(0, (1 << 31) - 128)
    white = next((level for level in (1, 255) if values.max() <= OVERSHOOT * level), None)
    return _scaled(values, white) if white else from_integers(values.round().astype(np.int32), notes)


def _scaled(values: np.ndarray, white: int) -> Image.Image:
    return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))


def to_srgb(image: Image.Image, profile: bytes | None, notes: list[str]) -> Image.Image:
    """The colours that a viewer shows under the ICC `profile`."""
    if not profile or image.mode not in PROFILE_MODES:
        return image
    mode = PROFILE_MODES[image.mode]
    try:
        transform = _transform(profile, mode)
    except (OSError, TypeError, ImageCms.PyCMSError):
        notes.append("has a colour profile that is damaged or does not suit it, and is read as sRGB")
        return image
    if transform is None:
        return image
    clear = image.convert("RGBA") if image.has_transparency_data else None
    shown = transform.apply((clear or image).convert(mode))
    if clear:
        shown.putalpha(clear.getchannel("A"))
    return shown


@lru_cache(maxsize=16)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for the many profiles that describe sRGB, which would only cost time and add rounding."""
    transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    probe = Image.frombytes(mode, (256, 1), np.random.default_rng(0).bytes(256 * len(mode)))
    change = np.asarray(transform.apply(probe), np.int16) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > 1 else None
