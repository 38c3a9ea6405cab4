"""A user's data set as numbered samples: read in place, or copied once where it cannot be read again."""

import hashlib
import sqlite3
import threading
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
from PIL import Image

from diffusion_core.errors import InputError

from ..files.images import encode_png
from ..files.text import storable
from ..problems import BadSample, Problems
from ..store import Sample, Store, fingerprint_of
from .items import ItemReader

MAX_COPIED, MAX_REPEATS = 10_000_000, 10_000
ONE_PASS = "Give one finite pass over the data: training shuffles and repeats it by itself."


class ObjectStore(Store):
    location = "the Python data set"

    def __init__(self, reader: ItemReader, problems: Problems) -> None:
        self.problems, self.has_captions = problems, reader.has_captions
        self.summary = f"pictures with {'' if self.has_captions else 'no '}captions from {self.location}"
        self._reader, self._lock = reader, threading.Lock()


class Indexed(ObjectStore):
    """A map-style data set that gives the same item for the same index every time."""

    may_change = True

    def __init__(self, data: Any, reader: ItemReader, problems: Problems, probes: np.ndarray) -> None:
        super().__init__(reader, problems)
        self._data, self.part_sizes, self.image_of_row = data, [len(data)], np.arange(len(data))
        self._probes = probes
        self.fingerprint = self.take_fingerprint()

    def take_fingerprint(self) -> str:
        return fingerprint_of(self.count, [s and (s.key, s.caption) for s in self.read(self._probes, True)])

    def read(self, rows: np.ndarray, with_images: bool) -> list[Sample | None]:
        return list(map(self._sample, rows.tolist()))

    def _sample(self, row: int) -> Sample | None:
        name = f"item {row}"
        try:
            with self._lock:  # A data set written for worker processes may share one file handle.
                image, captions = self._reader.read(self._data[row])
            if len(captions) > 1:
                raise BadSample("has several captions, unlike the other items")
        except (BadSample, OSError) as error:
            self.problems.skip(name, str(error))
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

    def read(self, rows: np.ndarray, with_images: bool) -> list[Sample | None]:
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
