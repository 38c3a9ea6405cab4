"""Embedding a data set once."""

import json
import math
from collections.abc import Callable
from contextlib import closing
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from diffusion_core.errors import InputError
from diffusion_core.files import PathLike, atomic_path

from ..batches.delivery import Delivery, Tokenize
from ..batches.loading import Batch, Loader, collate
from ..batches.order import Share, as_rows, in_pieces
from ..files.images import Frame, ImageSize
from ..files.names import is_litter
from ..files.storage import Damaged
from ..files.text import storable
from ..problems import logger
from ..source import Progress, Source
from ..store import Block, Sample
from .files import ArrayFiles, checksum
from .metadata import CAPTION_COLUMN, CHECKSUMS, KEY_COLUMN, MetadataFiles, Record
from .store import IMAGES, MAX_FILE_ROWS, METADATA, SUFFIXES, TEXTS, Manifest, read_manifest, write_manifest

Embed = Callable[[Batch], tuple[Tensor, Tensor | None]]

MIN_FILE_ROWS, FILES_PER_FOLDER = 256, 64


def write_embeddings(
    source: Source,
    folder: PathLike,
    embed: Embed,
    clip_identity: str,
    *,
    image_size: ImageSize,
    interpolation: str = "bicubic",
    batch_size: int = 64,
    rank: int = 0,
    world_size: int = 1,
    workers: int = 0,
    processes: bool = False,
    device: torch.device | None = None,
    tokenize: Tokenize | None = None,
    progress: Progress = None,
) -> None:
    """Write one row for each sample of `source` (for a split, of the whole), and a zero row for a bad one.

    `embed` maps a batch to (image embeddings, text embeddings or None). Sound files that are there already
    are kept, so a second call resumes. The folder is whole once every rank has returned. `progress` is told
    (done, total) in this rank's samples. `workers` and the three options after it are those of a stream.
    """
    share, store = Share(batch_size, rank, world_size, workers), source._store
    # The rows of each file depend on the data alone, so any number of processes can resume.
    size = math.ceil(store.count / FILES_PER_FOLDER) if store.is_random_access else MAX_FILE_ROWS
    files = in_pieces(store.blocks(), min(max(size, MIN_FILE_ROWS), MAX_FILE_ROWS))
    root = source._output_folder(folder)
    _claim(root, Manifest(clip_identity, store.fingerprint, len(files), source._fit), store.location)
    loader = Loader(
        store,
        frame=Frame.of(image_size, 3, source._fit, interpolation),
        cache=source._cache,
        rules=source._rules,
    )

    @cache
    def example() -> dict[str, np.ndarray]:
        """For the shapes in a file of nothing but bad samples."""
        for row in chain.from_iterable(files):
            if sample := loader.load(np.array([row]))[0]:
                return _embed(embed, collate([sample]))
        raise store.nothing_usable()

    def paths_of(number: int) -> dict[str, Path]:
        label = str(number).zfill(len(str(len(files))))
        return {kind: root / kind / f"{kind}_{label}{suffix}" for kind, suffix in SUFFIXES.items()}

    def is_finished(number: int) -> bool:
        gaps = _gaps_if_finished(paths_of(number))
        return gaps is not None and not (source._rules > 1 and _has_come_back(loader, files[number], gaps))

    def load(rows: Block) -> tuple[list[Sample], list[Record | None]]:
        samples = loader.load(as_rows(rows))
        records = [Record(each.key, each.caption or "") if each else None for each in samples]
        return list(filter(None, samples)), records

    numbers = range(share.rank, len(files), share.world_size)
    pending = [number for number in numbers if not is_finished(number)]
    total = sum(len(files[number]) for number in numbers)
    done = total - sum(len(files[number]) for number in pending)
    if not pending:
        return
    loads = (partial(load, rows) for number in pending for rows in in_pieces([files[number]], batch_size))
    with closing(
        Delivery(workers, processes, device, tokenize).batches(loads, loader, batch_size)
    ) as batches:
        for number in pending:
            count = len(files[number])
            arrays: dict[str, np.ndarray] = {}
            records: list[Record] = []
            for batch, found in islice(batches, math.ceil(count / batch_size)):
                if usable := [place for place, record in enumerate(found, len(records)) if record]:
                    embedded = _embed(embed, batch)
                    arrays = arrays or _zeros_like(embedded, count)
                    for kind, array in arrays.items():
                        array[usable] = embedded[kind]
                records += [record or Record() for record in found]
                done += len(found)
                if progress:
                    progress(done, total)
            _write(paths_of(number), arrays or _zeros_like(example(), count), records, store.has_captions)


def _write(
    paths: dict[str, Path], arrays: dict[str, np.ndarray], records: list[Record], has_captions: bool
) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    checksums = {}
    for kind, array in arrays.items():
        with atomic_path(paths[kind]) as draft, draft.open("w+b") as file:
            np.save(file, array)
            checksums[paths[kind].name] = checksum(file)
    columns = {KEY_COLUMN: [storable(record.key) for record in records]}
    if has_captions:
        columns[CAPTION_COLUMN] = [storable(record.caption) for record in records]
    with atomic_path(paths[METADATA]) as draft:  # It is written last, so it marks the end.
        table = pa.table(columns, metadata={CHECKSUMS: json.dumps(checksums)})
        pq.write_table(table, draft, write_page_checksum=True)


def _gaps_if_finished(paths: dict[str, Path]) -> np.ndarray | None:
    """Which rows have no embedding. None if the files have to be written, or to be written again."""
    arrays = [paths[IMAGES], *[paths[TEXTS]][: paths[TEXTS].parent.exists()]]
    if not all(path.exists() for path in [*arrays, paths[METADATA]]):
        return None
    try:
        metadata = MetadataFiles([paths[METADATA].as_posix()], capacity=0)
        if not metadata.checksums.keys() <= {path.name for path in arrays}:
            return None
        for path in arrays:
            files = ArrayFiles([path.as_posix()], capacity=0)
            files.expect(metadata.checksums)
            files.verify()
        return metadata.read_gaps()
    except Damaged as error:
        logger.warning("%s. It is embedded again.", str(error).rpartition(". ")[0])
        return None


def _has_come_back(loader: Loader, rows: Block, gaps: np.ndarray) -> bool:
    """Whether a sample that was unusable, perhaps because it was still being copied, can now be read."""
    # To look would fetch a whole shard, so that is done only where its end was lost, as by a cut.
    if not (loader.store.is_random_access or gaps[-1]):
        return False
    return any(map(loader.is_usable, as_rows(rows)[gaps]))


def _claim(root: Path, manifest: Manifest, data: str) -> None:
    if root.exists() and not root.is_dir():
        raise InputError(f"{root} is a file. Choose a new folder for the embeddings.")
    # Listed before the manifest is read: another rank writes the manifest before anything else.
    occupied = root.exists() and any(not is_litter(path.name) for path in root.iterdir())
    found = read_manifest(root.as_posix())
    if found is None:
        if occupied:
            raise InputError(f"{root} holds something else. Choose a new folder for the embeddings.")
        write_manifest(root, manifest)
    elif found.clip_identity != manifest.clip_identity:
        raise InputError(
            f"{root} holds embeddings by another CLIP ({found.clip_identity}, not {manifest.clip_identity}). "
            "Use that CLIP, or choose a new folder."
        )
    elif found.data_fingerprint != manifest.data_fingerprint:
        raise InputError(f"{root} holds embeddings of other data than {data} now holds. Choose a new folder.")
    elif found.fit != manifest.fit:
        raise InputError(f"{root} was embedded with --fit {found.fit}. Keep that, or choose a new folder.")


def _embed(embed: Embed, batch: Batch) -> dict[str, np.ndarray]:
    with torch.no_grad():
        tensors = zip((IMAGES, TEXTS), embed(batch), strict=True)
        arrays = {kind: tensor.half().cpu().numpy() for kind, tensor in tensors if tensor is not None}
    if not all(np.isfinite(array).all() for array in arrays.values()):
        raise InputError(
            f"CLIP gave an embedding that is not finite in the batch that starts with {batch.keys[0]}. "
            "Check its weights and its precision."
        )
    return arrays


def _zeros_like(arrays: dict[str, np.ndarray], rows: int) -> dict[str, np.ndarray]:
    return {kind: np.zeros((rows, *array.shape[1:]), array.dtype) for kind, array in arrays.items()}
