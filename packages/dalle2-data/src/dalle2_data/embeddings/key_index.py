"""Finding stored embeddings by their images' paths."""

import os
import re
import sqlite3
import threading
from collections.abc import Iterable
from typing import Any

from ..files.images import is_image_name
from ..files.names import without_suffix
from ..files.text import storable
from .metadata import Record


class KeyIndex:
    """A temporary database on disk, so that memory does not grow with the number of keys."""

    def __init__(self, records: Iterable[Record]) -> None:
        self._records, self._lock = records, threading.Lock()
        # By process id. A forked worker may neither use nor close its parent's.
        self._databases: dict[int, sqlite3.Connection] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return KeyIndex, (self._records,)

    def __del__(self) -> None:
        if database := self._databases.get(os.getpid()):
            database.close()

    def rows_of(self, key: str, caption: str | None) -> list[int]:
        """The rows with this key. Keys may repeat across shards, so the caption must agree too."""
        key = _plain(key)
        candidates = self._execute("SELECT path, caption, row FROM rows WHERE name = ?", _bare_name(key))
        return [
            row
            for path, stored_caption, row in candidates
            if _same_image(path, key) and (not caption or not stored_caption or caption == stored_caption)
        ]

    def claim(self, row: int, image: int, name: str) -> str | None:
        """Assign `row` to an image. If another image already has the row, return that image's name."""
        self._execute("INSERT OR IGNORE INTO owners VALUES (?, ?, ?)", row, image, storable(name))
        ((owner, owner_name),) = self._execute("SELECT picture, name FROM owners WHERE row = ?", row)
        return None if owner == image else owner_name

    def _execute(self, query: str, *values: object) -> list[Any]:
        with self._lock:
            if os.getpid() not in self._databases:
                self._databases[os.getpid()] = self._build()
            return self._databases[os.getpid()].execute(query, values).fetchall()

    def _build(self) -> sqlite3.Connection:
        database = sqlite3.connect("", check_same_thread=False)
        database.execute("CREATE TABLE rows (name, path, caption, row)")
        database.execute("CREATE TABLE owners (row INTEGER PRIMARY KEY, picture, name)")
        records = ((_plain(key), caption) for key, caption in self._records)
        rows = ((_bare_name(path), path, caption, row) for row, (path, caption) in enumerate(records))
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
    if _stem(stored_path) == stored_path or _stem(key) == key:
        stored_path, key = _stem(stored_path), _stem(key)
    return f"/{stored_path}".endswith(f"/{key}")
