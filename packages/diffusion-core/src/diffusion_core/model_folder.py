"""The folder of a saved model: its files, and finding it on disk or the Hub. It imports no torch."""

from pathlib import Path

from .files import PathLike
from .hub import explaining_hub_errors, hub_id

FORMAT_VERSION = 2  # Version 1 is the same without bases and adapters.
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
_TRAINING_ONLY = ("checkpoints", "embeddings", "samples")  # Folders of a run that was uploaded whole.


def locate(source: PathLike, subfolder: str = "") -> Path:
    """The local folder for a path or a Hub id, which is downloaded if need be."""
    if Path(source).is_dir():
        return Path(source, subfolder)
    name, revision = hub_id(source)
    from huggingface_hub import snapshot_download

    # A tokenizer's files end in .txt or .model.
    wanted = [Path(subfolder, f"*.{suffix}").as_posix() for suffix in ("json", "safetensors")]
    wanted += [Path(subfolder, f"*{file}").as_posix() for file in ("merges.txt", "spiece.model")]
    unwanted = [Path(subfolder, each, "*").as_posix() for each in _TRAINING_ONLY]
    unwanted.append(f"*step-{'[0-9]' * 9}.safetensors")
    with explaining_hub_errors(name):
        folder = snapshot_download(name, revision=revision, allow_patterns=wanted, ignore_patterns=unwanted)
    return Path(folder, subfolder)
