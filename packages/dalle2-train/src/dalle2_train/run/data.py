"""A run's data, split the same way each time that it is opened."""

from typing import TYPE_CHECKING

from diffusion_core.errors import InputError

from .folder import RunFolder

if TYPE_CHECKING:
    from dalle2_data import Source


def open_data(data: str) -> "Source":
    from dalle2_data import open_source

    return open_source(data)


def check_same_data(folder: RunFolder, source: "Source", data: str) -> None:
    if source.fingerprint != folder.record["data_fingerprint"]:
        raise InputError(
            f"{data} is not the data that {folder.path} was trained on: files or captions differ. "
            f"Give the same data, or fine-tune on the new with --from {folder.path} and a new --out."
        )


def reopen(folder: RunFolder, data: str | None = None) -> tuple["Source", "Source"]:
    """The training and held-out splits of a run's own data, which is at `data` if it has moved."""
    source = open_data(data or folder.data)
    check_same_data(folder, source, data or folder.data)
    return source.split(folder.config.data.held_out)
