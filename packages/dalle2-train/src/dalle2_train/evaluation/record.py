"""`evaluation.json`, the images that it names, and the previews. docs/evaluation.md has the format."""

import hashlib
import io
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from diffusion_core.config import Config
from diffusion_core.files import atomic_path, write_json
from diffusion_core.versions import stamp

from ..engine.trackers import iter_metrics
from ..layout import EVALUATION_FILE, EVALUATION_IMAGES, preview_name, read_record
from ..pipeline.images import to_pil

if TYPE_CHECKING:
    from torch import Tensor

FORMAT_VERSION = 1
REAL_PREVIEW = "real.png"
PREVIEWS = f"step-{'[0-9]' * 9}.png"
LARGEST_SIDE = 256
PIPELINE, FORGETTING = "pipeline", "forgetting"
COLLECTION, NEW_CAPTIONS = "collection", "new_captions"

Scores = dict[str, float]
"""By metric. `<metric>_error` is a standard error; what could not be measured is absent."""
Parts = dict[str, Scores]
"""By part: `clip`, `prior`, `vqgan`, `unet1`, ..., `decoder` (the cascade), and the four names above."""


class Comparison(Config):
    """The file names of a real image and of those generated from its embedding and its caption.

    `nearest` is the training image that is nearest to the last of those.
    """

    caption: str | None = None
    real: str | None = None
    reconstruction: str | None = None
    drawn: str | None = None
    nearest: str | None = None
    nearest_caption: str | None = None


class Gallery(Config):
    """The file names of several images generated from one prompt, or from none."""

    prompt: str | None
    pictures: list[str]


class BeforeAndAfter(Config):
    """The file names of the images that the base and the fine-tuned model generated from the same noise."""

    prompt: str
    base: str
    tuned: str


class Evaluation(Config):
    held_out: bool
    """False if training data had to stand in."""
    samples: int
    distinct_captions: int
    steps: dict[str, int]
    """How far each stage was trained."""
    notices: list[str]
    scores: dict[str, Parts]
    """By kind of weights: `ema`, and `online` if asked for."""
    comparisons: list[Comparison]
    galleries: list[Gallery]
    old_prompts: tuple[BeforeAndAfter, ...] = ()
    collection: tuple[Comparison, ...] = ()
    """As `comparisons`, but of training samples."""


def steps_trained(run: Path) -> dict[str, int]:
    return {row["stage"]: row["step"] for row in iter_metrics(run)}


def write_images(run: Path, images: "Tensor") -> list[str]:
    """Returns the file names. They are hashes, so an evaluation that is cut short spoils no earlier one."""
    names = []
    for image in _thumbnails(images):
        encoded = io.BytesIO()
        image.save(encoded, "PNG")
        names.append(f"{hashlib.sha256(encoded.getvalue()).hexdigest()[:16]}.png")
        with atomic_path(run / EVALUATION_IMAGES / names[-1]) as draft:
            draft.write_bytes(encoded.getvalue())
    return names


def write_preview(generated: "Tensor", real: "Tensor", folder: Path, step: int) -> None:
    name = preview_name(step)
    for file, images in (REAL_PREVIEW, real), (name, generated):
        with atomic_path(folder / file) as draft:
            Image.fromarray(np.hstack([np.asarray(each) for each in _thumbnails(images)])).save(draft, "PNG")
    # Training that went back to an earlier checkpoint must not show the images of its lost steps.
    for later in folder.glob(PREVIEWS):
        if later.name > name:
            later.unlink()


def _thumbnails(images: "Tensor") -> list[Image.Image]:
    small = to_pil(images.nan_to_num())
    for image in small:
        image.thumbnail((LARGEST_SIDE, LARGEST_SIDE), Image.Resampling.LANCZOS)
    return small


def write_evaluation(run: Path, evaluation: Evaluation) -> None:
    write_json(run / EVALUATION_FILE, stamp(FORMAT_VERSION, "dalle2_train") | evaluation.model_dump())
    used = {name for gallery in evaluation.galleries for name in gallery.pictures}
    for row in *evaluation.comparisons, *evaluation.collection:
        used |= {name for name in (row.real, row.reconstruction, row.drawn, row.nearest) if name}
    used |= {name for each in evaluation.old_prompts for name in (each.base, each.tuned)}
    for path in (run / EVALUATION_IMAGES).glob("[0-9a-f]" * 16 + ".png"):
        if path.name not in used:
            path.unlink()


def read_evaluation(run: Path) -> Evaluation | None:
    path = run / EVALUATION_FILE
    if not path.exists():
        return None
    return read_record(path, FORMAT_VERSION, Evaluation, "Write it anew with: dalle2-train evaluate")
