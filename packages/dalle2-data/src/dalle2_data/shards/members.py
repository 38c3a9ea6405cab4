"""Decoding the members of a shard's samples. No member is ever unpickled."""

import io
import json
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import IO, Any

import numpy as np

from ..files.images import EXTENSIONS as IMAGE_EXTENSIONS
from ..files.images import decode
from ..files.text import decode_text, tidy_caption
from ..problems import BadSample
from .tars import Entry, Tar

CAPTION_FIELDS = ("txt", "caption", "text")
JSON_SAMPLES_TRIED = 16


def _decode_array(data: bytes) -> np.ndarray:
    try:
        return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    except Exception as error:  # NumPy evaluates the header as a literal, which fails in many ways.
        raise ValueError(error) from None


DECODERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(CAPTION_FIELDS, decode_text),
    **dict.fromkeys(("cls", "index", "id"), int),
    **dict.fromkeys(IMAGE_EXTENSIONS, decode),
    "json": lambda data: json.loads(decode_text(data)),
    "npy": _decode_array,
}


def decode_member(field: str, data: bytes) -> Any:
    """Plain formats are decoded; anything else stays bytes."""
    try:
        return DECODERS.get(field.rpartition(".")[2], bytes)(data)
    except (ValueError, RecursionError) as error:
        raise BadSample(f"has an unreadable .{field} member ({error})") from None


def first_of(names: Collection[str], fields: Collection[str]) -> str | None:
    return next((name for name in names if name in fields), None)


def find_caption_field(fields: Collection[str], tar: Tar) -> str | None:
    """A text member, or else the JSON one if the first samples of `tar` keep their captions there."""
    if field := first_of(CAPTION_FIELDS, fields):
        return field
    with tar.blob.open() as file:
        for entry in tar.entries[:JSON_SAMPLES_TRIED]:
            with suppress(BadSample):
                read_caption(file, entry, "json")
                return "json"
    return None


def read_caption(file: IO[bytes], entry: Entry, field: str) -> str:
    content = decode_member(field, entry.read(file, field))
    if field == "json":
        content = content.get("caption") if isinstance(content, dict) else None
    if isinstance(content, str) and (caption := tidy_caption(content)):
        return caption
    raise BadSample(f"has no caption in its .{field} member")


def read_embedding(file: IO[bytes], entry: Entry, field: str) -> np.ndarray:
    array = decode_member(field, entry.read(file, field))
    if array.dtype.kind != "f" or array.ndim == 0:
        raise BadSample(f"its .{field} holds {array.dtype} of shape {array.shape}, not an embedding")
    is_batch_of_one = array.ndim == 2 and len(array) == 1
    return array[0] if is_batch_of_one else array
