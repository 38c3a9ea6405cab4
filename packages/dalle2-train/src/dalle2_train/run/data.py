"""A run's data, read and split the same way each time that it is opened."""

from typing import TYPE_CHECKING

from dalle2_data.files.names import is_pipe
from diffusion_core.errors import InputError

from .config import DataSection
from .folder import RunFolder
from .planning.request import Request

if TYPE_CHECKING:
    from dalle2_data import Source

_OPENING = {"captions", "image_embeddings", "text_embeddings", "metadata", "index_width", "max_bad_share"}


def open_data(data: str, section: DataSection | None = None) -> "Source":
    from dalle2_data import open_source

    return open_source(data, **(section or DataSection()).model_dump(include=_OPENING, exclude_none=True))


def open_requested(request: Request, folder: RunFolder) -> "Source":
    """A run that has begun remembers how its data is read."""
    stored = folder.config.data.model_dump() if folder.begun else {}
    return open_data(request.data, DataSection.model_validate(request.section("data", stored)))


def splits(source: "Source", section: DataSection) -> tuple["Source", "Source"]:
    """The samples to train on, and those held out."""
    if section.max_samples and section.max_samples < source.count:
        source = source.split(section.max_samples)[1]
    held_out = section.held_out
    return source.split(round(held_out * source.count) if isinstance(held_out, float) else held_out)


def check_same_data(folder: RunFolder, source: "Source", data: str) -> None:
    if source.fingerprint != folder.record["data_fingerprint"]:
        raise InputError(
            f"{data} is not the data that {folder.path} was trained on: files or captions differ. "
            f"Give the same data, or fine-tune on the new with --from {folder.path} and a new --out."
        )


def reopen(folder: RunFolder, data: str | None = None) -> tuple["Source", "Source"]:
    """The training and held-out splits of a run's own data, which is at `data` if it has moved."""
    if data is None and is_pipe(folder.data):
        raise InputError(
            f"{folder.path} records a command, which runs only when you type it: {folder.data!r}"
        )
    source = open_data(data or folder.data, folder.config.data)
    check_same_data(folder, source, data or folder.data)
    return splits(source, folder.config.data)
