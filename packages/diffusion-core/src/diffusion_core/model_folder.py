"""The folder of a saved model: its files, and finding it on disk or the Hub. It imports no torch."""

import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .errors import CheckpointError
from .files import PathLike
from .hub import explaining_hub_errors, hub_id

FORMAT_VERSION = 2  # Version 1 is the same without bases and adapters.
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
# What a run that was uploaded whole has beside its models, and the copies of its checkpoints.
_TRAINING_FOLDERS = ("checkpoints", "embeddings", "latents", "replay", "samples", "*.damaged")
_CHECKPOINT_NAMES = (f"step-{'[0-9]' * 9}", "/latest", "/best")


def locate(source: PathLike, subfolder: str = "") -> Path:
    """The local folder for a path or a Hub id, which is downloaded if need be."""
    if Path(source).is_dir():
        return Path(source, subfolder)
    name, revision = hub_id(source)
    from huggingface_hub import snapshot_download

    # A tokenizer's files end in .txt or .model.
    wanted = [Path(subfolder, f"*.{suffix}").as_posix() for suffix in ("json", "safetensors")]
    wanted += [Path(subfolder, f"*{file}").as_posix() for file in ("merges.txt", "spiece.model")]
    unwanted = [Path(subfolder, each, "*").as_posix() for each in _TRAINING_FOLDERS]
    unwanted += [f"*{name}.safetensors" for name in _CHECKPOINT_NAMES]
    with explaining_hub_errors(name):
        folder = snapshot_download(name, revision=revision, allow_patterns=wanted, ignore_patterns=unwanted)
    return Path(folder, subfolder)


def inner_checksums(folder: Path) -> dict[str, int]:
    """The CRC-32 of the weights that outside libraries wrote to subfolders, for the config's `checksums`."""
    return {
        file.relative_to(folder).as_posix(): _crc32(file) for file in sorted(folder.glob("*/*.safetensors"))
    }


def check_inner_files(folder: Path, record: Mapping[str, Any]) -> None:
    """`record` is the folder's config file. An older one has no checksums."""
    found = inner_checksums(folder) if record.get("checksums") else {}
    for name, checksum in record.get("checksums", {}).items():
        if found.get(name) != checksum:
            cause = "is damaged: it was altered, and fails its checksum" if name in found else "is missing"
            raise CheckpointError(f"{folder / name} {cause}. Copy it again.")


def _crc32(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**24):
            checksum = zlib.crc32(block, checksum)
    return checksum
