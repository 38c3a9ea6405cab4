"""The PNG files that users get."""

import json
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from dalle2_data.files.images import EXTENSIONS
from diffusion_core.errors import InputError
from diffusion_core.files import atomic_path
from diffusion_core.versions import stamp

if TYPE_CHECKING:
    from torch import Tensor

FORMAT_VERSION = 1
_DIGITS = 5
_LONGEST_NAME_BYTES = 80


def to_pil(images: "Tensor") -> list[Image.Image]:
    """(batch, channels, height, width) in [0, 1], as grey, RGB or RGBA images."""
    channels = images.shape[1]
    if channels not in (1, 3, 4):
        raise InputError(f"images has {channels} channels, but an image should have 1, 3 or 4.")
    pixels = (images.detach().float().clamp(0, 1) * 255).round().byte().permute(0, 2, 3, 1).squeeze(3)
    return [Image.fromarray(each) for each in pixels.cpu().numpy()]


class OutputFolder:
    """Numbers PNG files in the order of saving, going on after those that are there already."""

    def __init__(self, path: Path, count: int) -> None:
        """Checks that `count` more images can be saved, before any time is spent on generating them."""
        self.path = path
        nearest = next(place for place in (path, *path.absolute().parents) if place.exists())
        if not nearest.is_dir():
            raise InputError(f"{nearest} is a file, but images go into a folder. Name another.")
        if nearest != path and path.suffix[1:].lower() in EXTENSIONS:
            raise InputError(f"{path} is an image's name, but images go into a folder. Name a folder.")
        numbered = (re.match(rf"(\d{{{_DIGITS}}})-", file.name) for file in path.glob("*.png"))
        self._number = max((int(match[1]) for match in numbered if match), default=0)
        if self._number + count >= 10**_DIGITS:
            raise InputError(f"A folder takes images up to number {10**_DIGITS - 1:,}. Use several folders.")

    def save(self, image: Image.Image, title: str, seed: int, settings: Mapping[str, Any]) -> Path:
        """The prompt and the seed get text fields of their own, and all `settings` one more, as JSON."""
        fields, given = PngInfo(), {name: value for name, value in settings.items() if value is not None}
        if "prompt" in given:
            fields.add_text("prompt", given["prompt"].encode(errors="replace").decode())
        fields.add_text("seed", str(seed))
        record = stamp(FORMAT_VERSION, "dalle2_train") | {"seed": seed, **given}
        fields.add_text("dalle2", json.dumps(record))
        self._number += 1
        # With the seed in the name, commands that share a folder at one time do not meet either.
        path = self.path / f"{self._number:0{_DIGITS}d}-{_safe_name(title)}-seed{seed}.png"
        with atomic_path(path) as draft:
            image.save(draft, "PNG", pnginfo=fields)
        return path


def _safe_name(title: str) -> str:
    """Letters and digits of any script, joined by hyphens."""
    words = re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", title).lower())
    return "-".join(words).encode()[:_LONGEST_NAME_BYTES].decode(errors="ignore").strip("-") or "picture"
