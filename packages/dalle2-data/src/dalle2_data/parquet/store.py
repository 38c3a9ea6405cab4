"""Parquet files as numbered samples.

A row group is too small to shuffle well, and can only be read from its start. So a part is a run of row
groups, which is copied to a temporary file while it is in use. Memory does not grow with the data.
"""

from array import array
from collections import Counter
from collections.abc import Collection, Iterator
from typing import IO, Any, NamedTuple

import numpy as np

from diffusion_core.errors import InputError

from ..batches.order import OPEN_PARTS
from ..files.names import base_name
from ..files.storage import Blob, open_file
from ..files.text import storable
from ..layouts.splits import Splits, choose_splits, leaving_out
from ..problems import Problems
from ..reading import Reading
from ..store import Sample, Store, fingerprint_of
from ..threads import OpenParts, in_parallel
from .columns import Columns, Row
from .files import BUFFER_BYTES, Footer, image_in, open_parquet, read_footer, rows_of, with_parquet

PART_BYTES = 128 << 20
MAX_BATCH_ROWS = 1024


class Part(NamedTuple):
    url: str
    groups: range
    first_row: int
    rows: int
    size: int


class Copy(NamedTuple):
    blob: Blob
    places: np.ndarray
    """For each sample: its row in the file, and the offset and size of its image and of its caption."""


class Parquet(Store):
    may_change = True  # The fingerprint covers only the ends of each file.

    def __init__(self, splits: Splits, reading: Reading, problems: Problems) -> None:
        """`splits` has each file's URL, and the split that its name gives."""
        urls, self.problems, self._splits = list(splits), problems, splits
        self.location = urls[0] + (f" and {len(urls) - 1:,} more files" if urls[1:] else "")
        footers = self._read_footers(urls)
        counts = Counter[str | None]()
        for url, footer in footers.items():
            counts[splits[url]] += footer.rows
        # The columns of a test split may be empty, so a file that is read shows what they are.
        likely = {reading.split} if reading.split in counts else choose_splits(counts, None, self.location)
        first = next(url for url in footers if splits[url] in likely)
        self._columns = columns = Columns(first, footers[first], reading, problems)
        if not columns.split:
            kept = choose_splits(counts, reading.split, self.location)
            footers = {url: footer for url, footer in footers.items() if splits[url] in kept}
        for url, footer in footers.items():
            columns.check(url, footer)

        self._parts = [part for url, footer in footers.items() for part in _parts_of(url, footer)]
        sizes = in_parallel(self._count_samples, self._parts, threads=8)
        if columns.split:
            counts = sum(sizes, Counter())
        self._kept: Collection[str | None] = choose_splits(counts, reading.split, self.location)
        self.part_sizes = [sum(size[split] for split in self._kept) for size in sizes]
        if not self.count:
            raise self.nothing_usable()
        self._copies: OpenParts[Copy] = OpenParts(OPEN_PARTS)

        self.has_captions = columns.caption is not None
        captions = f"captions from the column {columns.caption!r:.40}" if self.has_captions else "no captions"
        files = f"{len(footers):,} Parquet file{'s' if len(footers) > 1 else ''}"
        self.summary = f"{'samples' if columns.has_several else 'pictures'} in {files}, with {captions}"
        self.summary += leaving_out(counts.keys() - self._kept)
        contents = [(footer.groups, footer.checksum) for footer in footers.values()]
        choices = (
            columns.image,
            columns.caption,
            reading.caption_lines,
            reading.split if columns.split else None,
        )
        self.fingerprint = fingerprint_of(choices, contents, self.part_sizes)

    def _read_footers(self, urls: list[str]) -> dict[str, Footer]:
        footers = dict(zip(urls, in_parallel(read_footer, urls, threads=8), strict=True))
        unreadable = [url for url, footer in footers.items() if footer is None]
        for url in unreadable:
            self.problems.note(base_name(url), "is cut short or is not a Parquet file; download it again")
        self.problems.opening_share = len(unreadable) / len(urls)
        filled = {url: footer for url, footer in footers.items() if footer and footer.rows}
        if unreadable and (not filled or self.problems.opening_share > self.problems.max_bad_share):
            raise InputError(
                f"Cannot use {self.location}: {len(unreadable)} of {len(urls)} files are unreadable "
                f"({self.problems.lines[0]}). Check the files."
            )
        if not filled:
            raise self.nothing_usable()
        return filled

    def _split_of(self, part: Part, row: Row) -> str | None:
        return self._columns.split_of(row) or self._splits[part.url]

    def _count_samples(self, part: Part) -> Counter[str | None]:
        """By split. The footer tells, unless a row can give several samples or none."""
        columns = self._columns
        if not (columns.has_several or columns.split or columns.status):
            return Counter({self._splits[part.url]: part.rows})

        def count(parquet: Any) -> Counter[str | None]:
            rows = rows_of(parquet, columns.small, part.groups, MAX_BATCH_ROWS)
            return Counter(self._split_of(part, row) for row in rows for _ in columns.captions(row))

        return with_parquet(part.url, count)

    def images_in(self, part: int) -> np.ndarray:
        if self._columns.has_several:
            return self._copies.get(part, self._copy).places[:, 0]
        return np.arange(self.part_sizes[part])

    def read_part(self, part: int, rows: np.ndarray, with_images: bool) -> list[Sample | None]:
        copy, file_name = self._copies.get(part, self._copy), base_name(self._parts[part].url)
        samples: list[Sample | None] = []
        with copy.blob.open() as file:
            for row, image_at, image_size, caption_at, caption_size in copy.places[rows].tolist():
                name, caption = f"{file_name}: row {row}", _read(file, caption_at, caption_size).decode()
                if image_size and (caption or not self.has_captions):
                    image = _read(file, image_at, image_size) if with_images else b""
                    samples.append(Sample(f"{file_name}/{row}", name, caption or None, image))
                else:
                    self.problems.skip(name, "has no caption" if image_size else "has no picture")
                    samples.append(None)
        return samples

    def _copy(self, number: int) -> Copy:
        part, columns, places = self._parts[number], self._columns, array("q")
        batch_size = min(max(BUFFER_BYTES * part.rows // max(part.size, 1), 1), MAX_BATCH_ROWS)

        def fill(target: IO[bytes]) -> None:
            target.truncate(target.seek(0))  # An earlier attempt may have written a part.
            del places[:]
            with open_file(part.url) as file:
                rows = rows_of(open_parquet(file), [columns.image, *columns.small], part.groups, batch_size)
                for at, row in enumerate(rows, part.first_row):
                    if self._split_of(part, row) in self._kept:
                        image = target.tell(), target.write(image_in(row[columns.image]) or b"")
                        for caption in columns.captions(row):
                            places.extend(
                                (at, *image, target.tell(), target.write(storable(caption).encode()))
                            )

        copy = Copy(Blob(part.url, fill=fill), np.frombuffer(places, np.int64).reshape(-1, 5))
        if len(copy.places) != self.part_sizes[number]:
            raise InputError(f"{part.url} has changed since it was opened. Restore it, or start a new run.")
        return copy


def _parts_of(url: str, footer: Footer) -> Iterator[Part]:
    start = first_row = rows = size = 0
    for stop, group in enumerate(footer.groups, 1):
        rows, size = rows + group[0], size + group[1]
        if size >= PART_BYTES or stop == len(footer.groups):
            yield Part(url, range(start, stop), first_row, rows, size)
            start, first_row, rows, size = stop, first_row + rows, 0, 0


def _read(file: IO[bytes], offset: int, size: int) -> bytes:
    file.seek(offset)
    return file.read(size)
