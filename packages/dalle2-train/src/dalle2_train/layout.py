"""The names of a run's folders and stages, and reading what those hold without torch."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from dalle2_data.files.names import is_litter
from diffusion_core.config import Config
from diffusion_core.errors import CheckpointError, ConfigError, InputError
from diffusion_core.model_folder import CONFIG_FILE, FORMAT_VERSION
from diffusion_core.versions import read_stamped

Record = TypeVar("Record", bound=Config)

CLIP, PRIOR, DECODER = PARTS = ("clip", "prior", "decoder")
VQGAN, EMBEDDINGS, LATENTS, CHECKPOINTS, SAMPLES = "vqgan", "embeddings", "latents", "checkpoints", "samples"
RUN_FILE = "run.json"
EVALUATION_FILE, EVALUATION_IMAGES = "evaluation.json", "evaluation"


def unet_stage(number: int) -> str:
    return f"unet{number}"


def unet_number(stage: str) -> int | None:
    found = re.fullmatch(r"unet(\d+)", stage)
    return int(found[1]) if found else None


def preview_name(step: int) -> str:
    """The file of sample images in a stage's folder under `SAMPLES`."""
    return f"step-{step:09d}.png"


def holds(folder: Path, part: str) -> bool:
    return (folder / part / CONFIG_FILE).is_file()


def parts_in(folder: Path) -> set[str]:
    return {part for part in PARTS if holds(folder, part)}


def is_run(folder: Path) -> bool:
    return (folder / RUN_FILE).is_file() or (folder / CHECKPOINTS).is_dir()


def read_record(file: Path, format_version: int, kind: type[Record], remedy: str) -> Record:
    """A stamped file whose other keys are the fields of `kind`."""
    stored = read_stamped(file, format_version)
    try:
        return kind.model_validate({key: stored[key] for key in kind.model_fields if key in stored})
    except ConfigError as error:
        raise CheckpointError(f"{file} is damaged ({error}). {remedy}") from None


def model_options(folder: Path, part: str) -> dict[str, Any]:
    """A saved model's config, unchecked."""
    return read_stamped(folder / part / CONFIG_FILE, FORMAT_VERSION).get("config", {})


def check_out(folder: Path, purpose: str, belongs: Callable[[str], bool]) -> None:
    """Refuse an --out that is a file, or holds an entry that neither `belongs` nor is litter."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise InputError(f"{folder} is a file. Give --out a new folder.")
    for entry in folder.iterdir():
        if not (belongs(entry.name) or is_litter(entry.name)):
            raise InputError(
                f"{folder} holds something other than {purpose}, such as {entry.name}. "
                "Give --out a new or empty folder."
            )
