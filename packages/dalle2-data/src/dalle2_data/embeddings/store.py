"""Stored embeddings in clip-retrieval's layout: img_emb/, text_emb/ and metadata/, file for file."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from diffusion_core.errors import InputError
from diffusion_core.versions import check_stamp

from ..batches.order import OPEN_PARTS
from ..files.arrays import ArrayFiles, gaps
from ..files.names import base_name
from ..files.storage import Blob, Missing, OpenParts, find_in, in_parallel, open_file, read_bytes, retrying
from ..files.text import tidy_caption
from ..problems import Problems
from ..store import Block, Sample, Store, by_part

MANIFEST = "embeddings.json"
FORMAT_VERSION = 1
KEY_COLUMN, CAPTION_COLUMN = "image_path", "caption"
MAX_BLOCK_ROWS = 1 << 20
MAX_FILE_ROWS = 16_384
"""Of the files that we write."""


def read_manifest(folder: str) -> dict[str, Any] | None:
    """What `write_embeddings` recorded; None for embeddings written by another program."""
    url = f"{folder}/{MANIFEST}"
    try:
        manifest = json.loads(read_bytes(url))
    except Missing:
        return None
    except json.JSONDecodeError as error:
        raise InputError(f"{url} is damaged: {error}. Delete the folder and embed again.") from error
    check_stamp(manifest if isinstance(manifest, dict) else {}, FORMAT_VERSION, url)
    return manifest


def file_number(url: str) -> int | None:
    """The last number in a file's name, padded or not."""
    numbers = re.findall(r"\d+", base_name(url))
    return int(numbers[-1]) if numbers else None


def check_aligned(urls: list[str], rows: list[int], other_urls: list[str], other_rows: list[int]) -> None:
    """Refuse two lists of files unless they pair up number for number and row for row."""
    numbers, other_numbers = [file_number(url) for url in urls], [file_number(url) for url in other_urls]
    if numbers != other_numbers and (len(urls), len(other_urls)) != (1, 1):
        shared = set(numbers) & set(other_numbers)
        lone = next((url for url in [*urls, *other_urls] if file_number(url) not in shared), None)
        cause = f"{lone} has no partner" if lone else f"the files beside {urls[0]} are numbered differently"
        raise InputError(
            f"Embeddings and their captions must pair up file for file, but {cause}. "
            "Restore the missing file, or remove the lone one."
        )
    for url, count, other, other_count in zip(urls, rows, other_urls, other_rows, strict=True):
        if count != other_count:
            raise InputError(f"{url} has {count:,} rows, but {other} has {other_count:,}. Embed them again.")


def read_footer(url: str) -> tuple[int, list[str]]:
    """A Parquet file's number of rows, and its columns."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    def read() -> tuple[int, list[str]]:
        with open_file(url) as file:
            try:
                table = pq.ParquetFile(file)
            except pa.ArrowInvalid as error:
                raise InputError(f"{url} is not a readable Parquet file ({error}). Restore it.") from error
            return table.metadata.num_rows, table.schema_arrow.names

    return retrying(url, read)


class StoredEmbeddings(Store):
    has_images = False
    has_image_embed = True

    def __init__(
        self,
        folder: str,
        problems: Problems,
        capacity: int = OPEN_PARTS,
        apart: tuple[str | None, str | None] | None = None,
    ) -> None:
        """With `apart`, the folders of text embeddings and of metadata, `folder` is the img_emb itself."""
        self.location, self.problems = folder, problems
        self.manifest = read_manifest(folder)
        places = (
            (folder, *apart)
            if apart
            else [f"{folder}/{name}" for name in ("img_emb", "text_emb", "metadata")]
        )
        image_urls, text_urls, self.metadata_urls = (
            find_in(place, pattern) if place else []
            for place, pattern in zip(places, ("*.npy", "*.npy", "*.parquet"), strict=True)
        )
        for place, urls in zip(apart or (), (text_urls, self.metadata_urls), strict=False):
            if place and not urls:
                raise InputError(f"Found no embedding or metadata files in {place}. Check the path.")
        if self.manifest and len(self.metadata_urls) < self.manifest["files"]:
            raise InputError(
                f"{folder} has {len(self.metadata_urls)} of its {self.manifest['files']} metadata files. "
                "Run the command that embedded it again to finish it."
            )
        self.images = ArrayFiles(image_urls, capacity)
        self.part_sizes = self.images.row_counts
        if not self.count:
            raise InputError(f"Found no embeddings in {places[0]}. Check the path.")
        self.texts = ArrayFiles(text_urls, capacity) if text_urls else None
        if self.texts:
            check_aligned(image_urls, self.part_sizes, text_urls, self.texts.row_counts)
        self.columns = self._check_metadata(image_urls)
        self._starts = np.cumsum([0, *self.part_sizes])
        self._metadata: OpenParts[Any] = OpenParts(capacity)
        self._in_memory: list[np.ndarray] | None = None

        self.has_captions, self.has_text_embed = CAPTION_COLUMN in self.columns, self.texts is not None
        self.clip_identity = self.manifest["clip_identity"] if self.manifest else None
        extras = ["captions"] * self.has_captions + ["text embeddings"] * self.has_text_embed
        self.summary = f"image embeddings with {' and '.join(extras) or 'no captions'}"
        self.fingerprint = self._fingerprint()

    def blocks(self) -> list[Block]:
        whole = super().blocks()
        return [
            block[i : i + MAX_BLOCK_ROWS] for block in whole for i in range(0, len(block), MAX_BLOCK_ROWS)
        ]

    def keep_in_memory(self, budget: int) -> None:
        """Load every row now, if they fit `budget` bytes as float32."""
        kinds, parts = self._kinds(), np.flatnonzero(self.part_sizes).tolist()
        if 2 * sum(files.total_bytes for files in kinds) <= budget:
            self._in_memory = [np.concatenate([f.read(i) for i in parts], dtype=np.float32) for f in kinds]

    def vectors(self, rows: np.ndarray) -> list[tuple[np.ndarray, np.ndarray | None] | None]:
        """(image embedding, text embedding) of each row; None for a gap."""
        if self._in_memory:
            kinds = [array[rows] for array in self._in_memory]
        else:
            kinds = [self._gather(files, rows) for files in self._kinds()]
        missing = np.any([gaps(array) for array in kinds], axis=0).tolist()
        texts: Iterable[np.ndarray | None] = kinds[1] if self.texts else [None] * len(rows)
        return [
            None if gap else (image, text) for gap, image, text in zip(missing, kinds[0], texts, strict=True)
        ]

    def read(self, rows: np.ndarray, pictures: bool) -> list[Sample | None]:
        samples: list[Sample | None] = [None] * len(rows)
        vectors = self.vectors(rows)
        for part, places, inner in by_part(self._starts, rows):
            name = base_name(self.images.headers[part].url)
            for place, row, record in zip(places, inner, self.records_at(rows[places]), strict=True):
                key, caption = str(record.get(KEY_COLUMN, f"{name}:{row}")), record.get(CAPTION_COLUMN)
                if (pair := vectors[place]) is None:
                    self.problems.note(name, "has gaps (rows that are zero or not finite), which are skipped")
                elif self.has_captions and caption is None:
                    self.problems.skip(f"{name}, row {row}", "has no caption")
                else:
                    caption = None if caption is None else tidy_caption(str(caption))
                    samples[place] = Sample(key, key, caption, image_embed=pair[0], text_embed=pair[1])
        return samples

    def records_at(self, rows: np.ndarray) -> list[dict[str, Any]]:
        """The metadata of some rows."""
        records = np.full(len(rows), {}, object)
        for part, places, inner in by_part(self._starts, rows) if self.columns else ():
            records[places] = self._metadata.get(part, self._read_metadata).take(inner).to_pylist()
        return records.tolist()

    def records(self) -> Iterator[tuple[str, str | None]]:
        """Each row's key and caption."""
        for part in np.flatnonzero(self.part_sizes).tolist():
            for batch in self._read_metadata(part).to_batches(MAX_FILE_ROWS):
                for record in batch.to_pylist():
                    caption = record.get(CAPTION_COLUMN)
                    yield str(record[KEY_COLUMN]), tidy_caption(str(caption)) if caption else None

    def _kinds(self) -> list[ArrayFiles]:
        return [self.images, self.texts] if self.texts else [self.images]

    def _gather(self, files: ArrayFiles, rows: np.ndarray) -> np.ndarray:
        row_shape = next(header.row_shape for header in files.headers if header.rows)
        gathered = np.empty((len(rows), *row_shape), np.float32)
        for part, places, inner in by_part(self._starts, rows):
            gathered[places] = files.read(part, inner)
        return gathered

    def _check_metadata(self, image_urls: list[str]) -> list[str]:
        if not self.metadata_urls:
            return []
        footers = in_parallel(read_footer, self.metadata_urls)
        check_aligned(image_urls, self.part_sizes, self.metadata_urls, [rows for rows, _ in footers])
        filled = {url: names for url, (rows, names) in zip(self.metadata_urls, footers, strict=True) if rows}
        columns = [name for name in (KEY_COLUMN, CAPTION_COLUMN) if any(name in n for n in filled.values())]
        for url, names in filled.items():
            for name in set(columns) - set(names):
                raise InputError(f"{url} has no {name} column, but the files beside it do. Embed it again.")
        return columns

    def _read_metadata(self, part: int) -> Any:
        import pyarrow as pa
        import pyarrow.parquet as pq

        url = self.metadata_urls[part]
        try:
            with Blob(url).open() as file:
                return pq.ParquetFile(file).read(self.columns, use_threads=False).combine_chunks()
        except (OSError, pa.ArrowException) as error:
            raise InputError(f"{url} is not a readable Parquet file ({error}). Restore it.") from error

    def _fingerprint(self) -> str:
        beginnings = [header.digest for files in self._kinds() for header in files.headers]
        return hashlib.sha256(repr((self.part_sizes, self.columns, beginnings)).encode()).hexdigest()[:16]
