"""What the generating commands do: they call the pipeline in seeded batches, and write PNG files."""

import json
import math
import re
import secrets
import sys
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from torch import Tensor
from typer import echo

from dalle2_data import read_picture
from dalle2_data.files.images import EXTENSIONS, Frame
from diffusion_core.errors import InputError
from diffusion_core.files import atomic_path
from diffusion_core.pretrained import dtype_of
from diffusion_core.sampling import Callback
from diffusion_core.versions import stamp

from ..engine.errors import remedies
from .dalle2 import DALLE2
from .images import to_pil
from .masks import Inpainted
from .placement import DTYPES, weight_bytes

FORMAT_VERSION = 1
_DIGITS = 5
_LONGEST_NAME_BYTES = 80
_LARGEST_BATCH = 64
_BATCH_PIXELS_SMALL, _BATCH_PIXELS_LARGE = 2**16, 2**20
_LARGE_MODEL_BYTES = 2**32
_Item = tuple[str | None, Path | None]  # The inputs of one image: a prompt and an image file.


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
        path = self.path / f"{self._number:0{_DIGITS}d}-{_file_name(title)}-seed{seed}.png"
        with atomic_path(path) as draft:
            image.save(draft, "PNG", pnginfo=fields)
        return path


def _file_name(title: str) -> str:
    """The title's first words, in any script. Marks stay with their letters: they are Hindi's vowels."""
    name = ""
    for character in unicodedata.normalize("NFKC", title[:1000]).lower():
        is_mark = unicodedata.category(character).startswith("M") and name[-1:] not in ("", "-")
        name += character if character.isalnum() or is_mark else "-"
    words = "-".join(filter(None, name.split("-")))
    return words.encode()[:_LONGEST_NAME_BYTES].decode(errors="ignore").strip("-") or "picture"


class Loaded(NamedTuple):
    """A model, with who is told of each file that is saved, and of each step."""

    model: DALLE2
    announce: Callable[[Path], object] = echo
    callback: Callback | None = None


class ImageWriter:
    """`options` go to the model, and into the files' record."""

    def __init__(
        self, loaded: Loaded, out: Path, seed: int | None, batch_size: int | None, options: Mapping[str, Any]
    ) -> None:
        model, self.announce, self.callback = loaded
        self.model, self.out = model, out
        self.size = model.decoder.config.stages[-1].size
        self.seed = secrets.randbelow(10**6) if seed is None else seed
        # An offloaded model lies on the host, so it gets the smaller batches too.
        small = model.decoder.device.type == "cpu" or weight_bytes(model.decoder) > _LARGE_MODEL_BYTES
        pixels = _BATCH_PIXELS_SMALL if small else _BATCH_PIXELS_LARGE
        self.batch_size = batch_size or min(max(pixels // math.prod(self.size), 1), _LARGEST_BATCH)
        self.options = {name: value for name, value in options.items() if value is not None}
        precision = {dtype: name for name, dtype in DTYPES.items()}.get(dtype_of(model.decoder.unets))
        self.facts = {} if precision == "fp32" else {"precision": precision}
        self.saved: list[Path] = []

    def generate(self, prompts: Sequence[str], num: int, sweep: Sequence[float] = ()) -> None:
        """With a `sweep`, each prompt is generated at each of those CFG scales, from the same seeds."""

        def sample(texts: list[str], **options: Any) -> Tensor:
            return self.model(texts if prompts else None, batch_size=len(texts), **options)

        items: list[_Item] = [(prompt, None) for prompt in prompts] or [(None, None)]
        if not sweep:
            self._write(sample, items, num, self.batch_size)
            return
        OutputFolder(self.out, len(items) * len(sweep) * num)
        for item in items:
            for scale in sweep:
                self.options["cond_scale"] = scale
                self._write(sample, [item], num, self.batch_size)
            self.seed += num

    def variations(self, files: Sequence[Path], num: int) -> None:
        # The variations of an image come from one call, so that they share its inversion.
        group = min(num, _LARGEST_BATCH)
        per_call = group * max(self.batch_size // group, 1)
        self._write(self.model.variations, [(None, file) for file in files], num, per_call)

    def interpolate(self, start: Path, end: Path, frames: int) -> None:
        folder = OutputFolder(self.out, frames)
        first, last = self._read([start, end])
        images = self._sample(partial(self.model.interpolate, first, last, frames), [self.seed])
        record = {"start": start.name, "end": end.name, "frames": frames, **self.facts, **self.options}
        for image in to_pil(images):
            self._note(folder.save(image, f"{start.stem} to {end.stem}", self.seed, record))

    def edit(self, file: Path, target: str, num: int) -> None:
        self._write(partial(self.model.edit, target_text=target), [(target, file)], num, self.batch_size)

    def inpaint(self, file: Path, mask: Path, prompt: str | None, num: int, keep_size: bool) -> None:
        frame = Frame.of(self.size, self.model.decoder.config.channels, self.model.config.fit)
        given = Inpainted(file, mask, frame, keep_size)

        def sample(prompts: list[str | None], **options: Any) -> Tensor:
            images, keep = (x.expand(len(prompts), *x.shape[1:]) for x in (given.pixels, given.keep))
            return self.model.inpaint(images, keep, prompt, **options)

        facts = {"picture": file.name, "mask": mask.name, "keep_size": keep_size or None}
        self._write(sample, [(prompt, None)], num, self.batch_size, facts=facts, finish=given.finished)

    def upscale(self, files: Sequence[Path], num: int) -> None:
        # Each image's own size decides at which stage it enters, so they go unscaled and one at a time.
        self._write(self.model.upscale, [(None, file) for file in files], num, 1, resize=False)

    def _read(self, files: Sequence[Path], resize: bool = True) -> Tensor:
        size, channels = self.size if resize else None, self.model.decoder.config.channels
        images = {file: read_picture(file, size, channels, fit=self.model.config.fit) for file in set(files)}
        return torch.stack([images[file] for file in files])

    def _sample(self, sample: Callable[..., Tensor], seeds: Sequence[int]) -> Tensor:
        keywords = self.options | {
            "generator": [torch.Generator().manual_seed(seed) for seed in seeds],
            "max_batch_size": self.batch_size,
            "progress": sys.stderr.isatty() and self.callback is None,
            "callback": self.callback,
        }
        with remedies("Generating", "lower --batch-size or --num", "Leave out --compile"):
            return sample(**keywords)

    def _write(
        self,
        sample: Callable[..., Tensor],
        items: list[_Item],
        num: int,
        per_call: int,
        resize: bool = True,
        facts: Mapping[str, Any] | None = None,
        finish: Callable[[Image.Image], Image.Image] = lambda image: image,
    ) -> None:
        """`num` images per item, with seeds that count up. `sample` takes images or prompts, and options.

        `facts` join each file's record, and `finish` turns the model's image into the one that is saved.
        """
        for file in [source for _, source in items if source]:
            self._read([file])  # A bad file is refused before any image is generated.
        folder = OutputFolder(self.out, len(items) * num)
        items = [item for item in items for _ in range(num)]
        for start in range(0, len(items), per_call):
            prompts, sources = zip(*items[start : start + per_call], strict=True)
            seeds = range(self.seed + start, self.seed + start + len(prompts))
            inputs = self._read(sources, resize) if all(sources) else list(prompts)
            images = to_pil(self._sample(partial(sample, inputs), seeds))
            for image, prompt, source, seed in zip(images, prompts, sources, seeds, strict=True):
                record = {"prompt": prompt, "picture": source and source.name, **self.facts, **(facts or {})}
                title = prompt or Path(record["picture"] or "").stem
                self._note(folder.save(finish(image), title, seed, record | self.options))

    def _note(self, file: Path) -> None:
        self.saved.append(file)
        self.announce(file)


def read_settings(file: Path) -> dict[str, Any]:
    """What `OutputFolder.save` recorded in the file."""
    with Image.open(file, formats=["PNG"]) as image:
        return json.loads(image.info["dalle2"])
