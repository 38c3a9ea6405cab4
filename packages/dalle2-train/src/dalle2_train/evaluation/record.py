"""`evaluation.json` and the images that it names. docs/evaluation.md describes the format."""

import hashlib
import io
from pathlib import Path

from PIL import Image

from diffusion_core.config import Config
from diffusion_core.files import atomic_path, write_json
from diffusion_core.versions import stamp

from ..engine.trackers.jsonl import read_metrics
from ..layout import read_record

FORMAT_VERSION = 1
RECORD_FILE = "evaluation.json"
IMAGE_FOLDER = "evaluation"
REAL_PREVIEW = "real.png"
PREVIEWS = f"step-{'[0-9]' * 9}.png"

Scores = dict[str, float]
"""By metric. `<metric>_error` is a standard error; what could not be measured is absent."""
Parts = dict[str, Scores]
"""By part: `clip`, `prior`, `vqgan`, `unet1`, `unet2`, ..., `decoder` (the whole cascade) and `pipeline`."""


class Comparison(Config):
    """The file names of a real image and of those generated from its embedding and its caption."""

    caption: str | None = None
    real: str | None = None
    reconstruction: str | None = None
    drawn: str | None = None


class Gallery(Config):
    """The file names of several images generated from one prompt, or from none."""

    prompt: str | None
    pictures: list[str]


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


def steps_trained(run: Path) -> dict[str, int]:
    return {row["stage"]: row["step"] for row in read_metrics(run)}


def write_image(run: Path, image: Image.Image) -> str:
    """Returns its file name: a hash, so that an evaluation that is cut short spoils no earlier one."""
    encoded = io.BytesIO()
    image.save(encoded, "PNG")
    name = f"{hashlib.sha256(encoded.getvalue()).hexdigest()[:16]}.png"
    with atomic_path(run / IMAGE_FOLDER / name) as draft:
        draft.write_bytes(encoded.getvalue())
    return name


def write_evaluation(run: Path, evaluation: Evaluation) -> None:
    write_json(run / RECORD_FILE, stamp(FORMAT_VERSION, "dalle2_train") | evaluation.model_dump())
    used = {name for gallery in evaluation.galleries for name in gallery.pictures}
    used |= {name for each in evaluation.comparisons for name in each.model_dump().values()}
    for path in (run / IMAGE_FOLDER).glob("[0-9a-f]" * 16 + ".png"):
        if path.name not in used:
            path.unlink()


def read_evaluation(run: Path) -> Evaluation | None:
    path = run / RECORD_FILE
    if not path.exists():
        return None
    return read_record(path, FORMAT_VERSION, Evaluation, "Write it anew with: dalle2-train evaluate")
