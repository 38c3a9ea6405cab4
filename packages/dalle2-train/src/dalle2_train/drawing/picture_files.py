"""The masks that users give, and the PNG files that they get."""

import json
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from torch import Tensor

from dalle2_data.files.pictures import Frame, decode, fit
from dalle2_data.problems import BadSample
from diffusion_core.checks import check_tensor
from diffusion_core.errors import InputError
from diffusion_core.files import atomic_path
from diffusion_core.versions import stamp

FORMAT_VERSION = 1
DIGITS = 5
LONGEST_NAME_BYTES = 80


def to_pil(images: Tensor) -> list[Image.Image]:
    """(batch, channels, height, width) in [0, 1], as grey, RGB or RGBA pictures."""
    channels = check_tensor("images", images, ("batch", "channels", "height", "width")).shape[1]
    if channels not in (1, 3, 4):
        raise InputError(f"images has {channels} channels, but a picture should have 1, 3 or 4.")
    pixels = (images.detach().float().clamp(0, 1) * 255).round().byte().permute(0, 2, 3, 1).squeeze(3)
    return [Image.fromarray(each) for each in pixels.cpu().numpy()]


def read_mask(path: Path, picture: Path, size: tuple[int, int]) -> Tensor:
    """(1, height, width), True where `picture` is kept, cropped and scaled as that is.

    The file marks what to draw anew by transparency or, if it has none, by white on black.
    """
    mask, (width, height) = _open(path), _open(picture).size
    if abs(mask.width * height / (mask.height * width) - 1) > 0.02:
        raise InputError(
            f"The mask {path} is {mask.width} by {mask.height} pixels, but should have the shape of its "
            f"picture, {width} by {height}."
        )
    alpha, grey = np.asarray(mask.getchannel("A")), np.asarray(mask.convert("L"))
    hole = alpha < 128 if (alpha < 128).any() else grey >= 128
    # A pixel that is partly in the hole is drawn anew, so that no rim of the old content stays.
    keep = torch.tensor(fit(Image.fromarray(hole).convert("L"), Frame.of(size, 1))) < 0.1 * 255
    if keep.all() or not keep.any():
        raise InputError(
            f"The mask {path} marks {'nothing' if keep.all() else 'all'} of the picture's middle, which the "
            "model sees. Make the part to draw anew white on black, or transparent."
        )
    return keep


class PictureFolder:
    """Numbers PNG files in the order of saving, going on after those that are there already."""

    def __init__(self, path: Path, count: int) -> None:
        """Refuses, before any is drawn, `count` pictures that could not be saved."""
        self.path = path
        if not (nearest := next(p for p in (path, *path.absolute().parents) if p.exists())).is_dir():
            raise InputError(f"{nearest} is a file, but pictures go into a folder. Name another.")
        numbered = (re.match(rf"(\d{{{DIGITS}}})-", file.name) for file in path.glob("*.png"))
        self._number = max((int(match[1]) for match in numbered if match), default=0)
        if self._number + count >= 10**DIGITS:
            raise InputError(f"A folder takes pictures up to number {10**DIGITS - 1:,}. Use several folders.")

    def save(self, picture: Image.Image, title: str, seed: int, settings: Mapping[str, Any]) -> Path:
        """The prompt and the seed get text fields of their own, and all `settings` one more, as JSON."""
        fields, given = PngInfo(), {name: value for name, value in settings.items() if value is not None}
        if "prompt" in given:
            fields.add_text("prompt", given["prompt"].encode(errors="replace").decode())
        fields.add_text("seed", str(seed))
        record = stamp(FORMAT_VERSION, "dalle2_train") | {"seed": seed, **given}
        fields.add_text("dalle2", json.dumps(record))
        self._number += 1
        # With the seed in the name, commands that share a folder at one time do not meet either.
        path = self.path / f"{self._number:0{DIGITS}d}-{_safe_name(title)}-seed{seed}.png"
        try:
            with atomic_path(path) as draft:
                picture.save(draft, "PNG", pnginfo=fields)
        except OSError as error:
            raise InputError(
                f"Cannot write to {self.path}: {error.strerror}. Choose another folder."
            ) from error
        return path


def _open(path: Path) -> Image.Image:
    try:
        return decode(str(path), 4)
    except BadSample as error:
        raise InputError(f"{path} {error}. Give another picture.") from None


def _safe_name(title: str) -> str:
    """Letters and digits of any script, joined by hyphens."""
    words = re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", title).lower())
    return "-".join(words).encode()[:LONGEST_NAME_BYTES].decode(errors="ignore").strip("-") or "picture"
