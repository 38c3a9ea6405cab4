"""The folder of a saved model: its files, and finding it on disk or the Hub. It imports no torch."""

import re
from pathlib import Path

from .errors import CheckpointError
from .files import PathLike

FORMAT_VERSION = 1
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"


def locate(source: PathLike, subfolder: str = "") -> Path:
    """The local folder for a path or a Hub id, which is downloaded if need be."""
    if Path(source).is_dir():
        return Path(source, subfolder)
    hub_id = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source)
    # "runs/typo" beside a folder "runs" is a mistyped path, and should not be sent to the Hub.
    if not hub_id or Path(source).parent.is_dir():
        raise CheckpointError(f"{source} is not a folder. Give a saved model's folder, or a Hub id.")
    from huggingface_hub import snapshot_download

    patterns = [Path(subfolder, f"*.{suffix}").as_posix() for suffix in ("json", "safetensors")]
    try:
        return Path(snapshot_download(str(source), allow_patterns=patterns), subfolder)
    except Exception as error:  # The Hub client's errors differ between its HTTP back ends.
        raise CheckpointError(
            f"{source} is not a folder, and the Hub did not serve it ({type(error).__name__}). "
            "Check the name, your connection and your access."
        ) from error
