"""A run's data, read and split the same way each time that it is opened."""

from typing import Any

from dalle2_data import Source, open_source
from dalle2_data.files.names import is_pipe
from diffusion_core.errors import InputError

from ..stages.spec import DataOpening, DataSection
from .folder import RunFolder


def open_data(data: Any, opening: DataOpening) -> Source:
    return open_source(data, **opening.model_dump(include=set(DataOpening.model_fields)))


def used_part(source: Source, section: DataSection) -> Source:
    if section.max_samples and section.max_samples < source.count:
        return source.split(section.max_samples)[1]
    return source


def splits(source: Source, section: DataSection) -> tuple[Source, Source]:
    """The samples to train on, and those held out."""
    source, held_out = used_part(source, section), section.held_out
    return source.split(round(held_out * source.count) if isinstance(held_out, float) else held_out)


def check_same_data(folder: RunFolder, source: Source, place: str | None) -> None:
    """`place` is where `source` lies, or None for data from Python."""
    if source.fingerprint == folder.record.data_fingerprint:
        return
    cause = "its images or captions differ. Give the same data"
    if place and folder.data is None:
        cause = "that came from Python. Resume by calling dalle2_train.train(data, out=...) again"
    raise InputError(
        f"{place or 'This'} is not the data that {folder.path} was trained on: {cause}, "
        f"or fine-tune on the new data with --from {folder.path} and a new --out."
    )


def reopen(folder: RunFolder) -> tuple[Source, Source]:
    """The training and held-out splits of a run's own data."""
    if not folder.exists:
        raise InputError(f"{folder.path} does not record its data.")
    if folder.data is None:
        raise InputError(f"The data of {folder.path} came from Python, and has no path.")
    if is_pipe(folder.data):
        raise InputError(
            f"{folder.path} records a command, which runs only when you type it: {folder.data!r}"
        )
    source = open_data(folder.data, folder.config.data)
    check_same_data(folder, source, folder.data)
    return splits(source, folder.config.data)


def evaluation_splits(folder: RunFolder, data: Any) -> tuple[Source | None, Source]:
    """The run's own splits, wherever its data now lies. Other `data` is all held out."""
    if data is not None:
        source = open_data(data, folder.config.data if folder.exists else DataOpening())
        if folder.exists and source.fingerprint == folder.record.data_fingerprint:
            return splits(source, folder.config.data)
        return None, source
    try:
        return reopen(folder)
    except InputError as error:
        remedy = "Give some with --data (in Python, data=)."
        raise InputError(f"Cannot reopen the run's data. {remedy} ({error})") from error
