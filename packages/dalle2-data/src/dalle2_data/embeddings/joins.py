"""Ways to give each sample its own stored embedding, and never another's."""

import os
import re
import sqlite3
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from diffusion_core.errors import InputError

from ..batches.order import OPEN_PARTS
from ..files.pictures import EXTENSIONS
from ..files.text import storable
from ..store import Sample, Store
from .store import CAPTION_COLUMN, KEY_COLUMN, MAX_FILE_ROWS, StoredEmbeddings

EMBEDDING_BUDGET = 1 << 30


class Join(ABC):
    def __init__(self, stored: StoredEmbeddings) -> None:
        self.stored = stored

    @abstractmethod
    def locate(self, row: int, sample: Sample) -> int | None:
        """The sample's row among the stored embeddings."""

    def attach(self, rows: np.ndarray, samples: Sequence[Sample | None]) -> list[Sample | None]:
        joined: list[Sample | None] = [None] * len(samples)
        found = [
            (place, sample, stored_row)
            for place, (row, sample) in enumerate(zip(rows.tolist(), samples, strict=True))
            if sample is not None and (stored_row := self.locate(row, sample)) is not None
        ]
        vectors = self.stored.vectors(np.array([row for *_, row in found])) if found else []
        for (place, sample, _), pair in zip(found, vectors, strict=True):
            if pair is None:
                self.stored.problems.gap(sample.name)
            else:
                sample.image_embed, sample.text_embed = pair
                joined[place] = sample
        return joined


class JoinByRow(Join):
    """For what `write_embeddings` wrote for this very data."""

    def locate(self, row: int, sample: Sample) -> int | None:
        return row


class JoinByCheckedRow(JoinByRow):
    """A shard can be packed anew beside its old statistics, which leaves the data's fingerprint as it was."""

    def attach(self, rows: np.ndarray, samples: Sequence[Sample | None]) -> list[Sample | None]:
        joined = super().attach(rows, samples)
        for sample, record in zip(joined, self.stored.records_at(rows), strict=True):
            read = {KEY_COLUMN: sample.key, CAPTION_COLUMN: sample.caption} if sample else {}
            if sample and any(text and storable(text) != record[name] for name, text in read.items()):
                raise InputError(
                    f"{sample.name} is not the sample that {self.stored.location} has in its place: "
                    "the shard has changed. Embed the data again into a new folder."
                )
        return joined


class JoinByKey(Join):
    """For clip-retrieval's output, whose order and file numbers say nothing: only `image_path` does."""

    def __init__(self, stored: StoredEmbeddings, picture_of_row: np.ndarray | None) -> None:
        if KEY_COLUMN not in stored.columns:
            raise InputError(
                f"{stored.location} has no metadata with an {KEY_COLUMN} column, so its rows cannot "
                "be matched to pictures. Restore the metadata, or embed the data again."
            )
        super().__init__(stored)
        self._picture_of_row, self._lock = picture_of_row, threading.Lock()
        self._indexes: dict[int, sqlite3.Connection] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return JoinByKey, (self.stored, self._picture_of_row)

    def __del__(self) -> None:
        if index := getattr(self, "_indexes", {}).get(os.getpid()):
            index.close()

    def locate(self, row: int, sample: Sample) -> int | None:
        key = _plain(sample.key)
        with self._lock:
            query = "SELECT path, caption, row FROM rows WHERE name = ?"
            candidates = self._index().execute(query, [_name(key)]).fetchall()
        # Keys may repeat from shard to shard; a caption that differs shows that the row is another's.
        rows = [
            row
            for path, caption, row in candidates
            if _same_picture(path, key) and (None in (caption, sample.caption) or caption == sample.caption)
        ]
        if len(rows) == 1:
            self._claim(rows[0], row, sample)
            return rows[0]
        self.stored.problems.skip(
            sample.name, f"has {len(rows) or 'no'} embeddings under its name and caption"
        )
        return None

    def _claim(self, stored_row: int, row: int, sample: Sample) -> None:
        """Namesakes with one caption, or with none, are told apart by nothing: one would be mismatched."""
        picture = row if self._picture_of_row is None else int(self._picture_of_row[row])
        with self._lock:
            index = self._index()
            index.execute(
                "INSERT OR IGNORE INTO owners VALUES (?, ?, ?)", [stored_row, picture, storable(sample.name)]
            )
            owner, name = index.execute(
                "SELECT picture, name FROM owners WHERE row = ?", [stored_row]
            ).fetchone()
        if owner != picture:
            raise InputError(
                f"{name} and {sample.name} both match row {stored_row:,} of {self.stored.location}. "
                "Give them different names, or embed the data with `dalle2-train embed`."
            )

    def _index(self) -> sqlite3.Connection:
        """Keys in a temporary database on disk, so that memory does not grow with their number."""
        if os.getpid() not in self._indexes:
            index = sqlite3.connect("", check_same_thread=False)
            index.execute("CREATE TABLE rows (name, path, caption, row)")
            index.execute("CREATE TABLE owners (row INTEGER PRIMARY KEY, picture, name)")
            records = ((_plain(path), caption) for path, caption in self.stored.records())
            rows = ((_name(path), path, caption, row) for row, (path, caption) in enumerate(records))
            index.executemany("INSERT INTO rows VALUES (?, ?, ?, ?)", rows)
            index.execute("CREATE INDEX names ON rows (name)")
            self._indexes[os.getpid()] = index
        return self._indexes[os.getpid()]


def _plain(path: str) -> str:
    return storable(re.sub(r"^(\./)+", "", path.replace("\\", "/")))


def _stem(path: str) -> str:
    stem, _, extension = path.rpartition(".")
    return stem if extension.lower() in EXTENSIONS else path


def _name(path: str) -> str:
    return _stem(path).rpartition("/")[2]


def _same_picture(stored_path: str, key: str) -> bool:
    """A stored path may begin with the folder where the pictures lay, and either may lack the extension."""
    if _stem(stored_path) == stored_path or _stem(key) == key:
        stored_path, key = _stem(stored_path), _stem(key)
    return f"/{stored_path}".endswith(f"/{key}")


def open_join(store: Store, folder: str) -> Join:
    listed_in_memory = store.picture_of_row is not None
    # A folder's batches draw on every file at once; a local file costs nothing to keep open.
    files_per_part = store.count if listed_in_memory else -(-max(store.part_sizes) // MAX_FILE_ROWS)
    stored = StoredEmbeddings(folder, store.problems, capacity=OPEN_PARTS * files_per_part)
    if listed_in_memory:
        stored.keep_in_memory(EMBEDDING_BUDGET)
    if stored.manifest is None:
        return JoinByKey(stored, store.picture_of_row)
    if stored.manifest["data_fingerprint"] != store.fingerprint or stored.count != store.count:
        raise InputError(
            f"The embeddings in {folder} were made from other data than {store.location} now holds. "
            "Embed it again into a new folder."
        )
    return JoinByRow(stored) if listed_in_memory else JoinByCheckedRow(stored)
