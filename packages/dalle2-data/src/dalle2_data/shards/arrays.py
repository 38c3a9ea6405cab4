"""One `.npy` file for each shard, in which the last digits of a sample's key give its row."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from diffusion_core.errors import InputError

from ..batches.order import OPEN_PARTS
from ..embeddings.files import Embeds, PairedFiles, gaps
from ..files.names import base_name, file_number
from ..files.storage import find_in
from ..store import spread

TEXT_PREFIXES = ("text", "txt")
ROW_DIGITS = re.compile("[0-9]{1,18}")


def file_finder(folder: str, of_text: bool) -> Callable[[str], str]:
    """A function from a shard to its embedding file in `folder`."""
    urls, numbered = find_in(folder, "*.npy"), defaultdict(list)
    # Reordered text embeddings are also named img_emb, so the prefix matters only in a mixed folder.
    for url in [url for url in urls if base_name(url).startswith(TEXT_PREFIXES) == of_text] or urls:
        numbered[file_number(url)].append(url)

    def file_of(shard: str) -> str:
        digits = _shard_digits(shard)
        if len(found := numbered[int(digits)]) != 1:
            raise InputError(
                f"{shard} needs one embedding file numbered {int(digits)} in {folder}, such as "
                f"img_emb_{digits}.npy, but there are {len(found)}. Mend that, or leave it out."
            )
        return found[0]

    return file_of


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
        self._shards, self._index_width, self._shard_width = shards, index_width, shard_width
        by_number: dict[int, str] = {}
        for shard in shards:
            if (other := by_number.setdefault(int(_shard_digits(shard)), shard)) != shard:
                raise InputError(f"{other} and {shard} would share one embedding file. Open them apart.")
        images = list(map(file_finder(image_folder, of_text=False), shards)) if image_folder else []
        texts = list(map(file_finder(text_folder, of_text=True), shards)) if text_folder else []
        self.files = PairedFiles(images, texts, OPEN_PARTS)

    def rows_of(self, part: int, keys: Sequence[str]) -> np.ndarray:
        """The row of each of a shard's keys."""
        shard, header = self._shards[part], self.files.first.headers[part]
        rows = np.array([self._row(key, shard, len(keys[0])) for key in keys], np.int64)
        if len(np.unique(rows)) < len(rows):
            raise InputError(f"Two keys in {shard} name the same embedding row. Check index_width.")
        if header.rows == len(rows):
            # Rows in the tar's order would fit by their number, and silently belong to other images.
            unclaimed = np.setdiff1d(np.arange(header.rows), rows)
            if len(unclaimed) and not gaps(self.files.first.read(part, unclaimed)).any():
                raise InputError(
                    f"{header.url} has a row for each sample of {shard}, but not at the rows that the keys "
                    "name. Reorder it so that row N belongs to the key that ends in N, or embed again."
                )
        return rows

    def read(self, part: int, rows: np.ndarray) -> list[Embeds | None]:
        """None for a gap, which at the file's end is absent rather than zero."""
        is_present = rows < self.files.first.row_counts[part]
        return spread(self.files.read(part, rows[is_present]) if is_present.any() else [], is_present)

    def _row(self, key: str, shard: str, usual_length: int) -> int:
        digits, name = _shard_digits(shard), key.rpartition("/")[2]
        edge = -self._index_width if self._index_width else self._shard_width or len(digits)
        prefix, row = name[:edge], name[edge:]
        if self._index_width or self._shard_width:
            fits = not prefix.isdecimal() or int(prefix) == int(digits)
        else:  # The widths are guessed, so the key must fit exactly.
            fits = prefix == digits and len(key) == usual_length
        if not (fits and ROW_DIGITS.fullmatch(row)):
            raise InputError(
                f"The key {key!r} in {shard} is not the shard's number followed by a row, so its embedding "
                "cannot be found. Set index_width to the number of digits that give the row."
            )
        return int(row)


def _shard_digits(shard: str) -> str:
    digits = re.findall(r"(\d+)[^\d/\s]*\.t(?:ar|gz)", base_name(shard), re.IGNORECASE)
    if not digits:
        raise InputError(f"{shard} has no number by which to find its embedding file. Name it like 0001.tar.")
    return digits[-1]
