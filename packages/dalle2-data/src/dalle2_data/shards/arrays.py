"""One `.npy` file for each shard, in which the last digits of a sample's key give its row."""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from diffusion_core.errors import InputError

from ..batches.order import OPEN_PARTS
from ..embeddings.store import file_number
from ..files.arrays import ArrayFiles, gaps
from ..files.names import base_name
from ..files.storage import find_in

TEXT_PREFIXES = ("text", "txt")


def shard_digits(shard: str) -> str:
    digits = re.findall(r"(\d+)[^\d/\s]*\.t(?:ar|gz)", base_name(shard), re.IGNORECASE)
    if not digits:
        raise InputError(f"{shard} has no number by which to find its embedding file. Name it like 0001.tar.")
    return digits[-1]


class ShardFiles:
    """The embedding files in a folder, by number."""

    def __init__(self, folder: str, of_text: bool) -> None:
        urls = find_in(folder, "*.npy")
        # Reordered text embeddings are named img_emb too, so a prefix counts only beside the other kind.
        named_so = [url for url in urls if base_name(url).startswith(TEXT_PREFIXES) == of_text]
        self.folder, self._numbered = folder, defaultdict(list)
        for url in named_so or urls:
            self._numbered[file_number(url)].append(url)

    def of(self, shard: str) -> str:
        number = int(shard_digits(shard))
        urls = self._numbered[number]
        if len(urls) != 1:
            raise InputError(
                f"{shard} needs one embedding file numbered {number} in {self.folder}, such as "
                f"img_emb_{shard_digits(shard)}.npy, but there are {len(urls)}. Mend that, or leave it out."
            )
        return urls[0]


class ShardArrays:
    """Image embeddings, text embeddings or both for a list of shards."""

    def __init__(
        self,
        shards: Sequence[str],
        image_folder: str | None,
        text_folder: str | None,
        index_width: int | None = None,
        shard_width: int | None = None,
    ) -> None:
        if any(width is not None and width < 1 for width in (index_width, shard_width)):
            raise InputError("index_width and shard_width count digits, so they must be at least 1.")
        self.shards, self.index_width, self.shard_width = shards, index_width, shard_width
        by_number: dict[int, str] = {}
        for shard in shards:
            if (other := by_number.setdefault(int(shard_digits(shard)), shard)) != shard:
                raise InputError(f"{other} and {shard} would share one embedding file. Open them apart.")
        self.images, self.texts = self._open(image_folder, False), self._open(text_folder, True)
        self.kinds = [files for files in (self.images, self.texts) if files]
        for first, last in zip(self.kinds[0].headers, self.kinds[-1].headers, strict=True):
            if first.rows != last.rows:
                raise InputError(
                    f"{first.url} has {first.rows:,} rows, but {last.url} has {last.rows:,}. Embed again."
                )

    def rows_of(self, part: int, keys: Sequence[str]) -> np.ndarray:
        """The row of each of a shard's keys."""
        shard, header = self.shards[part], self.kinds[0].headers[part]
        rows = np.array([self._row(key, shard, len(keys[0])) for key in keys], np.int64)
        if len(np.unique(rows)) < len(rows):
            raise InputError(f"Two keys in {shard} name the same embedding row. Check index_width.")
        # Rows in the tar's order would fit by their number, and silently belong to other pictures.
        unclaimed = np.setdiff1d(np.arange(header.rows), rows) if header.rows == len(rows) else rows[:0]
        if len(unclaimed) and not gaps(self.kinds[0].read(part, unclaimed)).any():
            raise InputError(
                f"{header.url} has a row for each sample of {shard}, but not at the rows that the keys name. "
                "Reorder it so that row N belongs to the key that ends in N, or embed again."
            )
        return rows

    def read(self, part: int, rows: np.ndarray) -> list[tuple[np.ndarray | None, np.ndarray | None] | None]:
        """(image, text) for each row; None for a gap, which at the file's end is absent rather than zero."""
        places = np.flatnonzero(rows < self.kinds[0].row_counts[part])
        pairs: list[tuple[np.ndarray | None, np.ndarray | None] | None] = [None] * len(rows)
        if len(places):
            images, texts = (
                files.read(part, rows[places]) if files else None for files in (self.images, self.texts)
            )
            missing = np.any([gaps(array) for array in (images, texts) if array is not None], axis=0)
            for i in np.flatnonzero(~missing):
                pairs[places[i]] = (
                    None if images is None else images[i],
                    None if texts is None else texts[i],
                )
        return pairs

    def _open(self, folder: str | None, of_text: bool) -> ArrayFiles | None:
        if folder is None:
            return None
        return ArrayFiles(list(map(ShardFiles(folder, of_text).of, self.shards)), OPEN_PARTS)

    def _row(self, key: str, shard: str, usual_length: int) -> int:
        digits, name = shard_digits(shard), key.rpartition("/")[2]
        edge = len(name) - self.index_width if self.index_width else self.shard_width or len(digits)
        prefix, index = name[: max(edge, 0)], name[max(edge, 0) :]
        is_guess = not (self.index_width or self.shard_width)
        fits = re.fullmatch("[0-9]{1,18}", index) and (not prefix.isdecimal() or int(prefix) == int(digits))
        if not fits or (is_guess and (prefix != digits or len(key) != usual_length)):
            raise InputError(
                f"The key {key!r} in {shard} is not the shard's number followed by a row, so its embedding "
                "cannot be found. Set index_width to the number of digits that give the row."
            )
        return int(index)
