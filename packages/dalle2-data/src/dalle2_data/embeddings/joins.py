"""Matching each sample with its own stored embedding."""

import math
import os
import re
import sqlite3
import threading
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from diffusion_core.errors import InputError

from ..batches.order import OPEN_PARTS
from ..files.images import is_image_name
from ..files.names import without_suffix
from ..files.text import storable
from ..store import Sample, Store, spread
from .metadata import KEY_COLUMN, Record
from .store import MAX_FILE_ROWS, StoredEmbeddings

EMBEDDING_BUDGET = 1 << 30


def open_join(store: Store, root: str) -> "Join":
    # A folder's batches draw on every file at once; a local file costs nothing to keep open.
    files_per_part = math.ceil(max(store.part_sizes) / (1 if store.is_random_access else MAX_FILE_ROWS))
    stored = StoredEmbeddings(root, store.problems, capacity=OPEN_PARTS * files_per_part)
    if store.is_random_access:
        stored.keep_in_memory(EMBEDDING_BUDGET)
    if stored.manifest is None:
        return JoinByKey(stored, store.image_of_row)
    if stored.manifest.data_fingerprint != store.fingerprint or stored.count != store.count:
        raise InputError(
            f"The embeddings in {root} were made from other data than {store.location} now holds. "
            "Embed it again into a new folder."
        )
    return CheckedJoin(stored) if store.may_change else Join(stored)


class Join:
    """Matches by row number, for embeddings that `write_embeddings` wrote for the same data."""

    def __init__(self, stored: StoredEmbeddings) -> None:
        self.stored = stored

    def attach(self, rows: np.ndarray, samples: Sequence[Sample | None]) -> list[Sample | None]:
        """The samples at `rows` with their embeddings; None for those that have none."""
        located = [
            self._locate(row, sample) if sample else None
            for row, sample in zip(rows.tolist(), samples, strict=True)
        ]
        is_found = [row is not None for row in located]
        found = self.stored.embeds_at(np.array([row for row in located if row is not None], np.int64))
        joined: list[Sample | None] = []
        for sample, has_row, embeds in zip(samples, is_found, spread(found, is_found), strict=True):
            if sample and embeds:
                sample.image_embed, sample.text_embed = embeds
            elif sample and has_row:
                self.stored.problems.gap(sample.name)
            joined.append(sample if embeds else None)
        return joined

    def attach_latents(self, rows: np.ndarray, samples: Sequence[Sample | None]) -> list[Sample | None]:
        """The same for rows that hold an autoencoder's latents. The samples keep their embeddings."""
        copies = self.attach(rows, [sample and replace(sample) for sample in samples])
        pairs = zip(samples, copies, strict=True)
        return [replace(own, latents=copy.image_embed) if own and copy else None for own, copy in pairs]

    def _locate(self, row: int, sample: Sample) -> int | None:
        return row


class CheckedJoin(Join):
    """Also compares each sample with the key and the caption that were stored beside its embedding."""

    def attach(self, rows: np.ndarray, samples: Sequence[Sample | None]) -> list[Sample | None]:
        joined = super().attach(rows, samples)
        for sample, record in zip(joined, self.stored.by_part(rows, self.stored.metadata.read), strict=True):
            if sample and record != (storable(sample.key), storable(sample.caption or record.caption)):
                raise InputError(
                    f"{sample.name} is not the sample that {self.stored.location} has in its place: "
                    "the data has changed. Embed it again into a new folder."
                )
        return joined


class JoinByKey(Join):
    """Matches by `image_path`, because clip-retrieval's rows are not in the order of the data.

    The paths are kept in a temporary database on disk, so that memory does not grow with their number.
    """

    def __init__(self, stored: StoredEmbeddings, image_of_row: np.ndarray | None) -> None:
        super().__init__(stored)
        self._image_of_row, self._lock = image_of_row, threading.Lock()
        # By process id. A forked worker may neither use nor close its parent's.
        self._databases: dict[int, sqlite3.Connection] = {}
        if KEY_COLUMN not in stored.metadata.columns:
            raise InputError(
                f"{stored.location} has no metadata with an {KEY_COLUMN} column, so its rows cannot "
                "be matched to pictures. Restore the metadata, or embed the data again."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return JoinByKey, (self.stored, self._image_of_row)

    def __del__(self) -> None:
        if database := self._databases.get(os.getpid()):
            database.close()

    def _locate(self, row: int, sample: Sample) -> int | None:
        key = _plain(sample.key)
        candidates = self._execute("SELECT path, caption, row FROM rows WHERE name = ?", _bare_name(key))
        rows = [  # Keys may repeat across shards, so the caption must agree too.
            found
            for path, caption, found in candidates
            if _same_image(path, key) and (not caption or not sample.caption or caption == sample.caption)
        ]
        if len(rows) != 1:
            reason = f"has {len(rows) or 'no'} embeddings under its name and caption"
            self.stored.problems.skip(sample.name, reason)
            return None
        # Two images with the same name and caption cannot be told apart, so one would be mismatched.
        image = row if self._image_of_row is None else int(self._image_of_row[row])
        self._execute("INSERT OR IGNORE INTO owners VALUES (?, ?, ?)", rows[0], image, storable(sample.name))
        ((owner, owner_name),) = self._execute("SELECT image, name FROM owners WHERE row = ?", rows[0])
        if owner != image:
            raise InputError(
                f"{owner_name} and {sample.name} both match row {rows[0]:,} of {self.stored.location}. "
                "Give them different names, or embed the data with `dalle2-train embed`."
            )
        return rows[0]

    def _execute(self, query: str, *values: object) -> list[Any]:
        with self._lock:
            if os.getpid() not in self._databases:
                self._databases[os.getpid()] = _index(self.stored.metadata)
            return self._databases[os.getpid()].execute(query, values).fetchall()


def _index(records: Iterable[Record]) -> sqlite3.Connection:
    database = sqlite3.connect("", check_same_thread=False)
    database.execute("CREATE TABLE rows (name, path, caption, row)")
    database.execute("CREATE TABLE owners (row INTEGER PRIMARY KEY, image, name)")
    plain = ((_plain(key), caption) for key, caption in records)
    rows = ((_bare_name(path), path, caption, row) for row, (path, caption) in enumerate(plain))
    database.executemany("INSERT INTO rows VALUES (?, ?, ?, ?)", rows)
    database.execute("CREATE INDEX names ON rows (name)")
    return database


def _plain(path: str) -> str:
    return storable(re.sub(r"^(\./)+", "", path.replace("\\", "/")))


def _stem(path: str) -> str:
    return without_suffix(path) if is_image_name(path) else path


def _bare_name(path: str) -> str:
    return _stem(path).rpartition("/")[2]


def _same_image(stored_path: str, key: str) -> bool:
    """A stored path may begin with the folder where the images lay, and either may lack the extension."""
    if not (is_image_name(stored_path) and is_image_name(key)):
        stored_path, key = _stem(stored_path), _stem(key)
    return f"/{stored_path}".endswith(f"/{key}")
