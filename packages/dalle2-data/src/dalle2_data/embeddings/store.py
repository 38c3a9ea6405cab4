"""Stored embeddings as a data set: img_emb/, text_emb/ and metadata/, file for file, and our manifest."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from diffusion_core.errors import InputError
from diffusion_core.files import write_json
from diffusion_core.versions import check_stamp, stamp

from ..batches.order import OPEN_PARTS, in_pieces
from ..files.names import base_name
from ..files.storage import Missing, find_in, read_bytes
from ..problems import Problems
from ..store import Block, Sample, Store, fingerprint_of
from .files import Embeds, PairedFiles, check_aligned, pair_rows
from .metadata import CAPTION_COLUMN, KEY_COLUMN, MetadataFiles, read_footer

FORMAT_VERSION = 1
MANIFEST = "embeddings.json"
IMAGES, TEXTS, METADATA = "img_emb", "text_emb", "metadata"
SUFFIXES = {IMAGES: ".npy", TEXTS: ".npy", METADATA: ".parquet"}
MAX_FILE_ROWS = 16_384
"""The most rows in a file that we write."""
MAX_BLOCK_ROWS = 1 << 20


class Manifest(NamedTuple):
    clip_identity: str
    data_fingerprint: str
    files: int
    fit: str = "crop"


class Files(NamedTuple):
    images: list[str]
    texts: list[str]
    metadata: list[str]


def find_files(root: str) -> Files:
    return Files(*(find_in(f"{root}/{kind}", f"*{suffix}") for kind, suffix in SUFFIXES.items()))


def find_files_apart(*folders: str | None) -> Files:
    """From separate folders of image embeddings, text embeddings and metadata."""
    files = []
    for folder, suffix in zip(folders, SUFFIXES.values(), strict=True):
        files.append(find_in(folder, f"*{suffix}") if folder else [])
        if folder and not files[-1]:
            raise InputError(f"Found no {suffix} files in {folder}. Check the path.")
    return Files(*files)


def keyed_root(image_folder: str | None, text_folder: str | None) -> str | None:
    """The root of the clip-retrieval output that these folders belong to, if it has image paths."""

    def root_of(folder: str) -> str | None:
        root = folder.rpartition("/")[0] if base_name(folder) in (IMAGES, TEXTS) else folder
        files = find_files(root)
        has_keys = files.images and files.metadata and KEY_COLUMN in read_footer(files.metadata[0]).columns
        return root if has_keys else None

    roots = {root_of(folder) for folder in (image_folder, text_folder) if folder}
    if len(roots) > 1:
        raise InputError(
            f"{image_folder} and {text_folder} order their rows differently. "
            "Give the img_emb and text_emb of one folder, or two folders of one file for each shard."
        )
    return roots.pop() if roots else None


def write_manifest(root: Path, manifest: Manifest) -> None:
    write_json(root / MANIFEST, stamp(FORMAT_VERSION, "dalle2_data") | manifest._asdict())


def read_manifest(root: str) -> Manifest | None:
    """None for embeddings written by another program."""
    url = f"{root}/{MANIFEST}"
    try:
        record = json.loads(read_bytes(url))
        check_stamp(record if isinstance(record, dict) else {}, FORMAT_VERSION, url)
        return Manifest(*((Manifest._field_defaults | record)[name] for name in Manifest._fields))
    except Missing:
        return None
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError) as error:
        raise InputError(f"{url} is damaged ({error}). Delete the folder and embed again.") from error


class StoredEmbeddings(Store):
    has_images = False
    has_image_embed = True

    def __init__(
        self, root: str, problems: Problems, files: Files | None = None, capacity: int = OPEN_PARTS
    ) -> None:
        """`files` defaults to the files under `root`. Pass it when they are in separate folders."""
        self.location, self.problems = root, problems
        self.manifest, files = read_manifest(root), files or find_files(root)
        if self.manifest and len(files.metadata) < self.manifest.files:
            raise InputError(
                f"{root} has {len(files.metadata)} of its {self.manifest.files} metadata files. "
                "Run the command that embedded it again to finish it."
            )
        if not files.images:
            raise InputError(f"Found no image embeddings in {root}. Check the path.")
        self._arrays = PairedFiles(files.images, files.texts, capacity)
        self.part_sizes = self._arrays.first.row_counts
        if not self.count:
            raise InputError(f"The embedding files in {root} are empty. Embed the data again.")
        self.metadata = MetadataFiles(files.metadata, capacity)
        if files.metadata:
            check_aligned(self._arrays.first, self.metadata)
        for kind in self._arrays.kinds:
            kind.expect(self.metadata.checksums)
        self._in_memory: list[np.ndarray] = []

        self.has_captions, self.has_text_embed = CAPTION_COLUMN in self.metadata.columns, bool(files.texts)
        self.clip_identity = self.manifest.clip_identity if self.manifest else None
        extras = ["captions"] * self.has_captions + ["text embeddings"] * self.has_text_embed
        self.summary = f"image embeddings with {' and '.join(extras) or 'no captions'}"
        self.fingerprint = fingerprint_of(self.part_sizes, self.metadata.columns, self._arrays.digests)

    def blocks(self) -> list[Block]:
        return in_pieces(super().blocks(), MAX_BLOCK_ROWS)

    def keep_in_memory(self, budget: int) -> None:
        """Load every row now, if they fit `budget` bytes as float32."""
        kinds = self._arrays.kinds
        if sum(4 * h.rows * math.prod(h.row_shape) for files in kinds for h in files.headers) <= budget:
            self._in_memory = [files.read_all() for files in kinds]

    def embeds_at(self, rows: np.ndarray) -> list[Embeds | None]:
        if not self._in_memory:
            return self.by_part(rows, self._arrays.read)
        return pair_rows(self._in_memory[0][rows], self._in_memory[1][rows] if self.has_text_embed else None)

    def read_part(self, part: int, rows: np.ndarray, with_images: bool) -> Iterator[Sample | None]:
        file = base_name(self._arrays.first.urls[part])
        found = zip(rows.tolist(), self.metadata.read(part, rows), self._arrays.read(part, rows), strict=True)
        for row, (key, caption), embeds in found:
            if embeds is None:
                self.problems.note(file, "has gaps (rows that are zero or not finite), which are skipped")
                yield None
            elif self.has_captions and not caption:
                self.problems.skip(f"{file}, row {row}", "has no caption")
                yield None
            else:
                key = key or f"{file}:{row}"
                yield Sample(key, key, caption or None, image_embed=embeds.image, text_embed=embeds.text)
