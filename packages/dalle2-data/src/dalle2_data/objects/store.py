"""A user's data set as numbered samples: read in place, or copied once where it cannot be read again.

Hugging Face's `datasets` is known by its attributes alone, and is never imported.
"""

import copy
import hashlib
import random
import sqlite3
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
import webdataset as wds
from PIL import Image
from torch.utils.data import IterableDataset, Subset

from diffusion_core.errors import InputError
from diffusion_core.seeds import seeded

from ..files.images import encode_png
from ..files.storage import Unavailable
from ..files.text import storable
from ..problems import BadSample, Problems, logger
from ..reading import Reading
from ..store import Sample, Store, fingerprint_of
from .items import ClassNames, ItemReader

PROBES = 64
HOST = torch.device("cpu")
MAX_COPIED, MAX_REPEATS = 10_000_000, 10_000
ONE_PASS = "Give one finite pass over the data: training shuffles and repeats it by itself."


def open_object(data: Any, reading: Reading, problems: Problems) -> Store:
    """The data is read under a fixed seed, so that random transforms give the same in every process."""
    data = _split_of(data, reading)
    class_names, data = _class_names(data), _undecoded(data)

    if hasattr(data, "__len__") and hasattr(data, "__getitem__") and not isinstance(data, IterableDataset):
        probes = np.linspace(0, len(data) - 1, min(PROBES, len(data))).astype(np.int64).tolist()
        with seeded(0, HOST):
            untouched = _random_numbers()
        with seeded(0, HOST):
            examples = [item for item in _items(data, probes) if not isinstance(item, OSError)]
            reader = ItemReader(examples, class_names, reading)
            if not reader.has_caption_lists:
                store = Indexed(data, reader, problems, probes)
                if store.take_fingerprint() == store.fingerprint and _random_numbers() == untouched:
                    return store
                logger.warning(
                    "The data set has random transforms. Each item is read once and kept, so that it matches "
                    "its embedding. For random crops and flips, use the augmentation options."
                )
            return Copied(_items(data, range(len(data))), reader, problems)
    if not isinstance(data, Iterable):
        raise InputError(f"{data!r:.40} is not data. Give a path, or a data set of (image, caption).")
    with seeded(0, HOST):
        items = iter(_whole_pass(data) if isinstance(data, wds.DataPipeline) else data)
        examples = list(islice(items, PROBES))
        return Copied(chain(examples, items), ItemReader(examples, class_names, reading), problems)


def _split_of(data: Any, reading: Reading) -> Any:
    if not isinstance(data, Mapping):
        reading.refuse("the data set is not a dictionary of splits", "split")
        return data
    name = reading.split or (next(iter(data)) if len(data) == 1 else "train")
    if name not in data:
        raise InputError(f"The data has no {name!r} split among {list(data)[:8]}. Choose one with split=.")
    return data[name]


def _items(data: Any, rows: Iterable[int]) -> Iterator[Any]:
    """An item whose file cannot be read is replaced by the error."""
    for row in rows:
        try:
            yield data[row]
        except OSError as error:
            yield _if_bad(error)


def _if_bad(error: Exception) -> Exception:
    """Pillow's errors about a file's content have no number. A failed read says nothing about an item."""
    if getattr(error, "errno", None):
        raise Unavailable(
            f"Cannot read an item of the data set: {error}. Restore it, and try again."
        ) from error
    return error


def _class_names(data: Any) -> ClassNames:
    """From Hugging Face's ClassLabel columns, or from the `classes` of a torchvision data set."""
    while isinstance(data, Subset):
        data = data.dataset
    if isinstance(features := getattr(data, "features", None), Mapping):
        labels: dict[Any, Any] = {name: getattr(each, "feature", each) for name, each in features.items()}
        return {column: label.names for column, label in labels.items() if hasattr(label, "names")}
    if getattr(data, "target_transform", None):  # The numbers may no longer index the classes.
        return {}
    classes = getattr(data, "classes", ())
    return {1: [str(names[0] if isinstance(names, tuple) else names) for names in classes]}


def _undecoded(data: Any) -> Any:
    """A Hugging Face Dataset gives its files' bytes, which decode faster here and in several threads."""
    if hasattr(data, "cast_column") and hasattr(data, "format") and data.format["type"] != "custom":
        data = data.with_format(None, columns=data.format["columns"])
        for column, feature in data.features.items():
            if type(feature).__name__ == "Image":
                data = data.cast_column(column, type(feature)(decode=False))
    return data


def _whole_pass(pipeline: wds.DataPipeline) -> wds.DataPipeline:
    """Every rank reads the whole pipeline, because the stream shares the samples out later."""
    is_resampled = any(isinstance(stage, wds.ResampledShards) for stage in pipeline.pipeline)
    if pipeline.nsamples <= 0 and (pipeline.repetitions == sys.maxsize or is_resampled):
        raise InputError(f"The pipeline is endless, because it is resampled or repeated. {ONE_PASS}")
    whole = copy.copy(pipeline)
    whole.pipeline = [s for s in pipeline.pipeline if s not in (wds.split_by_node, wds.single_node_only)]
    return whole


def _random_numbers() -> tuple[float, ...]:
    return random.random(), np.random.random(), torch.rand((), device="cpu").item()


class ObjectStore(Store):
    location = "the Python data set"
    survives_fork = False  # By now it has been read, and so may hold open files or a database.

    def __init__(self, reader: ItemReader, problems: Problems) -> None:
        self.problems, self.has_captions = problems, reader.has_captions
        self.summary = f"pictures with {'' if self.has_captions else 'no '}captions from {self.location}"
        self._reader, self._lock = reader, threading.Lock()


class Indexed(ObjectStore):
    """A map-style data set that gives the same item for the same index every time."""

    may_change = True

    def __init__(self, data: Any, reader: ItemReader, problems: Problems, probes: list[int]) -> None:
        super().__init__(reader, problems)
        self._data, self.part_sizes, self.image_of_row = data, [len(data)], np.arange(len(data))
        self._probes = probes
        self.fingerprint = self.take_fingerprint()

    def take_fingerprint(self) -> str:
        return fingerprint_of(self.count, [s and (s.key, s.caption) for s in map(self._sample, self._probes)])

    def read_part(self, part: int, rows: np.ndarray, with_images: bool) -> Iterator[Sample | None]:
        return map(self._sample, rows.tolist())

    def _sample(self, row: int) -> Sample | None:
        name = f"item {row}"
        try:
            with self._lock:  # A data set written for worker processes may share one file handle.
                image, captions = self._reader.read(self._data[row])
            if len(captions) > 1:
                raise BadSample("has several captions, unlike the other items")
        except (BadSample, OSError) as error:
            self.problems.skip(name, str(_if_bad(error)))
            return None
        # The key is stored beside the embedding, so the digest reveals an image that has changed since.
        return Sample(f"{row}-{_digest(image)}", name, captions[0] if captions else None, image)


class Copied(ObjectStore):
    """One pass over the items, kept in a temporary database on disk.

    Samples are sorted by their content, so the order in which they came changes nothing.
    """

    def __init__(self, items: Iterable[Any], reader: ItemReader, problems: Problems) -> None:
        super().__init__(reader, problems)
        self._database = database = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, database.close)
        database.execute("CREATE TABLE images (key PRIMARY KEY, content)")
        database.execute("CREATE TABLE arrived (key, caption)")
        try:
            bad = self._copy(items)
            database.execute("CREATE TABLE samples AS SELECT * FROM arrived ORDER BY key, caption")
        except sqlite3.OperationalError as error:
            raise InputError(f"Cannot copy the data set: {error}. Set TMPDIR to a larger disk.") from error
        numbers = database.execute("SELECT dense_rank() OVER (ORDER BY key) - 1 FROM samples")
        self.image_of_row = np.fromiter((number for (number,) in numbers), np.int64)
        self.part_sizes = [len(self.image_of_row)]
        if not self.count:
            raise self.nothing_usable()
        problems.finish_listing(self.count + bad)
        self.fingerprint = ""
        for sample in database.execute("SELECT * FROM samples ORDER BY rowid"):
            self.fingerprint = fingerprint_of(self.fingerprint, sample)

    def read_part(self, part: int, rows: np.ndarray, with_images: bool) -> list[Sample]:
        content = "content" if with_images else "x''"
        query = f"SELECT key, caption, {content} FROM samples JOIN images USING (key) WHERE samples.rowid = ?"
        with self._lock:
            found = [self._database.execute(query, [row + 1]).fetchone() for row in rows.tolist()]
        return [Sample(key, f"image {key}", caption, image) for key, caption, image in found]

    def _copy(self, items: Iterable[Any]) -> int:
        """Returns the number of unusable items."""
        bad = different = repeats = 0
        for number, item in enumerate(items):
            if number >= MAX_COPIED or repeats > max(MAX_REPEATS, different):
                raise InputError(f"{self.location} seems endless after {number:,} items. {ONE_PASS}")
            try:
                if isinstance(item, OSError):
                    raise item
                image, captions = self._reader.read(item)
            except (BadSample, OSError) as error:
                self.problems.skip(f"item {number}", str(error))
                bad += 1
                continue
            key, content = _digest(image), image if isinstance(image, bytes) else encode_png(image)
            is_new = self._database.execute("INSERT OR IGNORE INTO images VALUES (?, ?)", [key, content])
            different, repeats = different + is_new.rowcount, 0 if is_new.rowcount else repeats + 1
            samples = [(key, storable(caption) or None) for caption in captions or [""]]
            self._database.executemany("INSERT INTO arrived VALUES (?, ?)", samples)
        return bad


def _digest(image: bytes | Image.Image) -> str:
    content = image if isinstance(image, bytes) else b"%d %d " % image.size + image.tobytes()
    return hashlib.sha256(content).hexdigest()[:24]
