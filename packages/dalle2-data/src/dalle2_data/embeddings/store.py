"""Stored embeddings as a data set of their own."""

import numpy as np

from diffusion_core.errors import InputError

from ..batches.order import OPEN_PARTS, in_pieces
from ..files.names import base_name
from ..problems import Problems
from ..store import Block, Sample, Store, fingerprint_of
from .layout import Files, find_files, read_manifest
from .metadata import CAPTION_COLUMN, MetadataFiles, Record
from .pairs import Embeds, PairedFiles, check_aligned, pair_rows

MAX_BLOCK_ROWS = 1 << 20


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
        self._in_memory: list[np.ndarray] = []

        self.has_captions, self.has_text_embed = CAPTION_COLUMN in self.metadata.columns, bool(files.texts)
        self.clip_identity = self.manifest.clip_identity if self.manifest else None
        extras = ["captions"] * self.has_captions + ["text embeddings"] * self.has_text_embed
        self.summary = f"image embeddings with {' and '.join(extras) or 'no captions'}"
        self.fingerprint = fingerprint_of(self.part_sizes, self.metadata.columns, self._arrays.digests)

    def blocks(self) -> list[Block]:
        return in_pieces(super().blocks(), MAX_BLOCK_ROWS)

    def read(self, rows: np.ndarray, with_images: bool) -> list[Sample | None]:
        found = zip(self.by_part(rows, self._named_records), self.embeds_at(rows), strict=True)
        return [self._sample(*record, embeds) for record, embeds in found]

    def keep_in_memory(self, budget: int) -> None:
        """Load every row now, if they fit `budget` bytes as float32."""
        kinds = self._arrays.kinds
        if sum(4 * files.size for files in kinds) <= budget:
            self._in_memory = [files.read_all() for files in kinds]

    def embeds_at(self, rows: np.ndarray) -> list[Embeds | None]:
        if not self._in_memory:
            return self.by_part(rows, self._arrays.read)
        return pair_rows(self._in_memory[0][rows], self._in_memory[1][rows] if self.has_text_embed else None)

    def _named_records(self, part: int, rows: np.ndarray) -> list[tuple[str, int, Record]]:
        file = base_name(self._arrays.first.urls[part])
        return [(file, *each) for each in zip(rows.tolist(), self.metadata.read(part, rows), strict=True)]

    def _sample(self, file: str, row: int, record: Record, embeds: Embeds | None) -> Sample | None:
        if embeds is None:
            self.problems.note(file, "has gaps (rows that are zero or not finite), which are skipped")
            return None
        if self.has_captions and not record.caption:
            self.problems.skip(f"{file}, row {row}", "has no caption")
            return None
        key = record.key or f"{file}:{row}"
        return Sample(key, key, record.caption or None, image_embed=embeds.image, text_embed=embeds.text)
