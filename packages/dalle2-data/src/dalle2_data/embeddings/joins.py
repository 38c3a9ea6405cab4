"""Matching each sample with its own stored embedding."""

import math
from collections.abc import Sequence

import numpy as np

from diffusion_core.errors import InputError

from ..batches.order import OPEN_PARTS
from ..files.text import storable
from ..store import Sample, Store, spread
from .key_index import KeyIndex
from .layout import MAX_FILE_ROWS
from .metadata import KEY_COLUMN
from .store import StoredEmbeddings

EMBEDDING_BUDGET = 1 << 30


def open_join(store: Store, root: str) -> "Join":
    # A folder's batches draw on every file at once; a local file costs nothing to keep open.
    files_per_part = (
        store.count if store.is_random_access else math.ceil(max(store.part_sizes) / MAX_FILE_ROWS)
    )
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
    """Matches by `image_path`, because clip-retrieval's rows are not in the order of the data."""

    def __init__(self, stored: StoredEmbeddings, image_of_row: np.ndarray | None) -> None:
        if KEY_COLUMN not in stored.metadata.columns:
            raise InputError(
                f"{stored.location} has no metadata with an {KEY_COLUMN} column, so its rows cannot "
                "be matched to pictures. Restore the metadata, or embed the data again."
            )
        super().__init__(stored)
        self._image_of_row, self._index = image_of_row, KeyIndex(stored.metadata)

    def _locate(self, row: int, sample: Sample) -> int | None:
        rows = self._index.rows_of(sample.key, sample.caption)
        if len(rows) != 1:
            reason = f"has {len(rows) or 'no'} embeddings under its name and caption"
            self.stored.problems.skip(sample.name, reason)
            return None
        # Two images with the same name and caption cannot be told apart, so one would be mismatched.
        image = row if self._image_of_row is None else int(self._image_of_row[row])
        if rival := self._index.claim(rows[0], image, sample.name):
            raise InputError(
                f"{rival} and {sample.name} both match row {rows[0]:,} of {self.stored.location}. "
                "Give them different names, or embed the data with `dalle2-train embed`."
            )
        return rows[0]
