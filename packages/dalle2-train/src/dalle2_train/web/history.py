"""The studio's folder: its images, the command behind each, and the images that were given to it."""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image

from dalle2_data.files.images import encode_png, open_image
from diffusion_core.config import Config
from diffusion_core.errors import InputError
from diffusion_core.files import atomic_path, write_json
from diffusion_core.versions import stamp

from ..layout import read_record
from ..pipeline.writer import OutputFolder, read_settings

FORMAT_VERSION = 1
MOST_UPLOADED_PIXELS = 50_000_000


class Entry(Config):
    command: str
    place: int
    """Which of the command's images this is, from 1."""
    checkpoints: list[str] = []  # noqa: RUF012
    """Those that the weights came from, if they were not the finished model's."""


class History:
    def __init__(self, folder: Path) -> None:
        OutputFolder(folder, 1)
        self.folder = folder

    def images(self) -> list[Path]:
        """The newest first."""
        return sorted(self.folder.glob("[0-9]" * 5 + "-*.png"), reverse=True)

    def find(self, name: str | None) -> Path:
        """An image or an input, by its file name."""
        if not name:
            raise InputError("No image is chosen. Choose one from the history, or upload one.")
        for image in *self.images(), *self.folder.glob("inputs/*.png"):
            if image.name == name:
                return image
        raise InputError("That image is no longer in the studio's folder. Choose another.")

    def record(self, image: Path, entry: Entry) -> None:
        write_json(self._entry_file(image), stamp(FORMAT_VERSION, "dalle2_train") | entry.model_dump())

    def entry(self, image: Path) -> Entry | None:
        with suppress(InputError):  # A command may have written into this folder too.
            return read_record(self._entry_file(image), FORMAT_VERSION, Entry, "")
        return None

    def settings(self, image: Path) -> dict[str, Any]:
        with suppress(KeyError, OSError, ValueError):
            return read_settings(image)
        return {}

    def upload(self, file: Path, channels: int) -> Path:
        try:
            image = open_image(file, channels)
        except InputError as error:
            raise InputError(str(error).replace(str(file), file.name)) from None
        if image.width * image.height > MOST_UPLOADED_PIXELS:
            raise InputError(f"{file.name} has more than {MOST_UPLOADED_PIXELS:,} pixels. Shrink it.")
        return self.keep(image)

    def keep(self, image: Image.Image) -> Path:
        """A command that names this file finds it later too."""
        content = encode_png(image)
        path = self.folder / "inputs" / f"{hashlib.sha256(content).hexdigest()[:12]}.png"
        with atomic_path(path) as draft:
            draft.write_bytes(content)
        return path

    def _entry_file(self, image: Path) -> Path:
        return self.folder / "history" / f"{image.stem}.json"
