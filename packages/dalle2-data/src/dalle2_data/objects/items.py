"""Finding the image and the captions in the items of a user's data set."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from diffusion_core.errors import InputError

from ..files.images import EXTENSIONS, decode, is_image_name
from ..files.storage import read_file
from ..layouts.columns import CAPTION_COLUMNS, FILE_COLUMNS, SURE_COLUMNS, column_named, known_columns
from ..problems import BadSample
from ..reading import Reading
from ..shards.tars import decode_member

CHANNEL_COUNTS = (1, 3, 4)
FLOAT_RANGES = ((0, 1), (-1, 1), (0, 255))
OVERSHOOT = 0.2  # Bicubic resizing leaves values a little outside the range.
NOT_CAPTIONS = {*FILE_COLUMNS, "filename", "id", "key", "url", "__key__", "__url__", "__local_path__"}
NO_CAPTIONS = 'or pass captions="none" to use the images alone'

Array = np.ndarray | torch.Tensor
ClassNames = Mapping[str | int, Sequence[str]]
"""The names of the classes, for each column or tuple position that holds class numbers."""


class ItemReader:
    """Reads tuples, dictionaries or bare images that are laid out like the `examples`."""

    def __init__(self, examples: Sequence[Any], class_names: ClassNames, reading: Reading) -> None:
        if not examples:
            raise InputError("Found no readable items in the data set. Check it.")
        rows = list(map(_fields, examples))
        # A missing value says nothing about its column, so each column is judged by one that is present.
        columns = {name: value for row in rows[::-1] for name, value in row.items() if value is not None}
        self._reading, by_name = reading, {str(name): name for name in columns}

        def chosen(wanted: str | None) -> Any:
            return None if wanted is None else by_name[column_named(by_name, wanted, "The data set")]

        self._image_field = _image_field(columns, chosen(reading.image_column))
        columns.pop(self._image_field)
        self._caption_field = chosen(reading.caption_column)
        if self._caption_field is None and reading.captions == "auto":
            self._caption_field = _caption_field(columns, class_names)
        self.has_captions = self._caption_field is not None
        self._class_names = class_names.get(self._caption_field) if self._caption_field else None
        is_list = isinstance(columns.get(self._caption_field), list | tuple)
        self.has_caption_lists = is_list or reading.caption_lines == "each"
        # The range belongs to the data set: one bright image in [-1, 1] looks like an image in [0, 1].
        images = [row.get(self._image_field) for row in rows]
        self._range = _range_of([_array(image) for image in images if isinstance(image, Array)], FLOAT_RANGES)

    def read(self, item: Any) -> tuple[bytes | Image.Image, list[str]]:
        """The image, still encoded if it came so, and its captions."""
        fields = _fields(item)
        captions = self._captions(fields.get(self._caption_field))
        if self.has_captions and not captions:
            raise BadSample("has no caption")
        return self._image(fields.get(self._image_field)), captions

    def _image(self, value: Any) -> bytes | Image.Image:
        if isinstance(value, Mapping):  # Hugging Face's Image feature, when it is not decoded.
            value = value["bytes"] or value["path"]
        if isinstance(value, str | os.PathLike):
            return read_file(os.fspath(value))
        if isinstance(value, Image.Image):
            return decode(value, channels=4 if value.has_transparency_data else 3)
        if isinstance(value, Array):
            return self._from_array(_array(value))
        if not isinstance(value, bytes):
            raise BadSample("has no image")
        return value

    def _from_array(self, array: np.ndarray) -> Image.Image:
        if not np.isfinite(array).all():
            raise BadSample("has pixels that are not finite")
        if array.dtype != np.uint8:
            low, high = _range_of([array], [self._range])
            array = ((array - low) * (255 / (high - low))).round().clip(0, 255).astype(np.uint8)
        return Image.fromarray(array[..., 0] if array.shape[-1] == 1 else array)

    def _captions(self, value: Any) -> list[str]:
        if isinstance(value, list | tuple):
            return [caption for each in value for caption in self._captions(each)]
        if isinstance(value, bytes):
            value = decode_member("json" if self._caption_field == "json" else "txt", value)
        if isinstance(value, Mapping) and (keys := known_columns(map(str, value), SURE_COLUMNS)):
            return self._captions(value[keys[0]])
        if self._class_names and value is not None and not isinstance(value, str):
            value = self._class_names[int(value)].replace("_", " ") if value >= 0 else None
        if value is not None and not isinstance(value, str):
            raise InputError(
                f"A caption must be text, but the data set gives {value!r:.60}. Make it give a string "
                f"(for a class number, the name of the class), {NO_CAPTIONS}."
            )
        return self._reading.captions_in(value or "")


def _fields(item: Any) -> dict[Any, Any]:
    if isinstance(item, Mapping):
        return dict(item)
    return dict(enumerate(item if isinstance(item, tuple | list) else [item]))


def _image_field(columns: Mapping[Any, Any], wanted: str | int | None) -> str | int:
    def is_image(value: Any) -> bool:
        is_encoded = isinstance(value, Mapping) and set(value) == {"bytes", "path"}
        return is_encoded or isinstance(value, Image.Image) or (isinstance(value, Array) and value.ndim > 1)

    named = [name for name in columns if name in (0, "image", "img") or str(name).lower() in EXTENSIONS]
    found = (
        [wanted]
        if wanted is not None
        else named or [name for name, value in columns.items() if is_image(value)]
    )
    if len(found) != 1:
        raise InputError(
            f"Cannot tell which of the data set's columns {list(columns)} holds the image. "
            "Choose one with image_column=."
        )
    value = columns[found[0]]
    is_path = isinstance(value, str) and "://" not in value and is_image_name(value)
    if not (is_image(value) or is_path or isinstance(value, bytes | os.PathLike)):
        raise InputError(
            f"The data set gives {value!r:.60} where an image should be. Each item must be one "
            "(image, caption) pair with a PIL image, a tensor or a local file, and not a batch."
        )
    return found[0]


def _caption_field(columns: Mapping[Any, Any], class_names: ClassNames) -> str | int | None:
    by_name = {str(name).lower(): name for name in columns}
    if known := next((by_name[name] for name in ("1", *CAPTION_COLUMNS) if name in by_name), None):
        return known
    record = columns.get("json", {})
    record = record if isinstance(record, Mapping) else decode_member("json", record)
    if isinstance(record, Mapping) and known_columns(map(str, record), SURE_COLUMNS):
        return "json"
    labels = [name for name in columns if name in class_names]
    texts = [
        name
        for name, value in columns.items()
        if isinstance(value[0] if isinstance(value, list) and value else value, str)
        and str(name).lower() not in NOT_CAPTIONS
    ]
    if texts or len(labels) > 1:
        raise InputError(
            f"Cannot tell which of the data set's columns {texts + labels} holds the captions. "
            f"Choose one with caption_column=, {NO_CAPTIONS}."
        )
    return labels[0] if labels else None


def _array(image: Array) -> np.ndarray:
    """(height, width, channels). Where the shape allows both, a tensor's channels come first."""
    if isinstance(image, torch.Tensor):
        array = (image.float() if image.is_floating_point() else image).numpy(force=True)
    else:
        array = image
    array = array[..., None] if array.ndim == 2 else array
    first, last = (array.shape[axis] in CHANNEL_COUNTS for axis in (0, -1))
    if array.ndim != 3 or not (first or last):
        raise InputError(
            f"The data set gives an image of shape {tuple(image.shape)}. Each item must be one image of "
            "shape (channels, height, width) or (height, width, channels), and not a batch."
        )
    is_channels_first = image.ndim == 3 and first and (not last or isinstance(image, torch.Tensor))
    return array.transpose(1, 2, 0) if is_channels_first else array


def _range_of(arrays: Sequence[np.ndarray], ranges: Sequence[tuple[int, int]]) -> tuple[int, int]:
    """The first of `ranges` that holds all the values."""
    finite = [array for array in arrays if np.isfinite(array).all()]
    least = min((float(array.min()) for array in finite), default=0)
    most = max((float(array.max()) for array in finite), default=0)
    for low, high in ranges:
        if low - OVERSHOOT <= least and most <= high + OVERSHOOT:
            return low, high
    raise InputError(
        f"The data set gives pixel values from {least:.3g} to {most:.3g}, but all its images must share one "
        "range: [0, 1], [-1, 1] or [0, 255]. Remove the normalisation from its transform."
    )
