"""Embedding a data set once, into clip-retrieval's layout."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from diffusion_core.errors import InputError
from diffusion_core.files import PathLike, atomic_path, write_json
from diffusion_core.versions import stamp

from ..batches.loading import Batch, Loader, collate, map_ahead
from ..batches.order import as_rows
from ..files.names import as_url, is_litter, is_local
from ..files.pictures import Frame, ImageSize
from ..files.text import storable
from ..source import Source, check_layout
from ..store import Block, Sample, Store
from .store import CAPTION_COLUMN, FORMAT_VERSION, KEY_COLUMN, MANIFEST, MAX_FILE_ROWS, read_manifest

if TYPE_CHECKING:
    from torch import Tensor

Embed = Callable[[Batch], tuple["Tensor", "Tensor | None"]]

KINDS = ("img_emb", "text_emb")
MIN_FILE_ROWS, FILES_PER_FOLDER = 256, 64


def write_embeddings(
    source: Source,
    folder: PathLike,
    embed: Embed,
    clip_identity: str,
    *,
    image_size: ImageSize,
    batch_size: int = 64,
    channels: int = 3,
    rank: int = 0,
    world_size: int = 1,
    workers: int = 0,
    progress: Callable[[int, int], object] | None = None,
) -> None:
    """Write one row for each sample of `source` (for a split, of the whole), and a zero row for a bad one.

    `embed` maps a batch to (image embeddings, text embeddings or None). Files that are there already are
    kept, so a second call resumes. The folder is whole once every rank has returned. `progress` is told
    (done, total) in this rank's samples.
    """
    check_layout(batch_size, rank, world_size, workers)
    store = source._store
    if not store.has_images:
        raise InputError(f"{store.location} holds embeddings already, and no pictures. Give the pictures.")
    if not is_local(as_url(folder)):
        raise InputError(f"Cannot write embeddings to {folder}. Give a local folder, and copy it afterwards.")
    target, files = Path(as_url(folder)), _file_rows(store)
    _claim(target, store, clip_identity, len(files))
    loader = Loader(store, Frame.of(image_size, channels), cache=source._cache)

    @cache
    def row_shapes() -> list[tuple[int, ...]]:
        rows = (np.array([row]) for row in chain.from_iterable(files))
        sample = next(filter(None, chain.from_iterable(map(loader.load, rows))), None)
        if sample is None:
            raise InputError(f"Found no usable samples in {store.location}. Run `dalle2-train check` on it.")
        return [array.shape[1:] for array in _embed(embed, [sample])]

    numbers = range(rank, len(files), world_size)
    done, total = 0, sum(len(files[number]) for number in numbers)
    for number in numbers:
        rows, label = as_rows(files[number]), f"{number:0{len(str(len(files)))}d}"
        kinds = [kind for kind in KINDS if kind == KINDS[0] or (target / kind).exists()]
        if _metadata_path(target, label).exists() and all(
            _array_path(target, k, label).exists() for k in kinds
        ):
            done += len(rows)
            continue
        arrays: list[np.ndarray] = []
        texts: list[tuple[str, str | None]] = []
        for samples in map_ahead(
            loader.load, np.split(rows, range(batch_size, len(rows), batch_size)), workers
        ):
            if places := [len(texts) + i for i, sample in enumerate(samples) if sample]:
                embedded = _embed(embed, list(filter(None, samples)))
                arrays = arrays or [np.zeros((len(rows), *new.shape[1:]), np.float16) for new in embedded]
                for array, new in zip(arrays, embedded, strict=True):
                    array[places] = new
            texts += [(sample.key, sample.caption) if sample else ("", "") for sample in samples]
            done += len(samples)
            if progress:
                progress(done, total)
        arrays = arrays or [np.zeros((len(rows), *shape), np.float16) for shape in row_shapes()]
        _write_file(target, label, arrays, texts, store.has_captions)


def _file_rows(store: Store) -> list[Block]:
    """The rows of each file. They depend on the data alone, so any number of processes can resume."""
    size = MAX_FILE_ROWS
    if store.picture_of_row is not None:
        size = min(size, max(MIN_FILE_ROWS, -(-store.count // FILES_PER_FOLDER)))
    return [block[start : start + size] for block in store.blocks() for start in range(0, len(block), size)]


def _claim(folder: Path, store: Store, clip_identity: str, files: int) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Choose a new folder for the embeddings.")
    # Listed before the manifest is read: another rank writes the manifest before anything else.
    occupied = folder.exists() and any(not is_litter(path.name) for path in folder.iterdir())
    manifest = read_manifest(folder.as_posix())
    if manifest is None:
        if occupied:
            raise InputError(f"{folder} holds something else. Choose a new folder for the embeddings.")
        record = {"clip_identity": clip_identity, "data_fingerprint": store.fingerprint, "files": files}
        write_json(folder / MANIFEST, stamp(FORMAT_VERSION, "dalle2_data") | record)
    elif manifest["clip_identity"] != clip_identity:
        raise InputError(
            f"{folder} holds embeddings by another CLIP ({manifest['clip_identity']}, not {clip_identity}). "
            "Use that CLIP, or choose a new folder."
        )
    elif manifest["data_fingerprint"] != store.fingerprint:
        raise InputError(
            f"{folder} holds embeddings of other data than {store.location} now holds. Choose a new folder."
        )


def _embed(embed: Embed, samples: Sequence[Sample]) -> list[np.ndarray]:
    import torch

    with torch.no_grad():
        arrays = [part.half().cpu().numpy() for part in embed(collate(samples)) if part is not None]
    if not all(np.isfinite(array).all() for array in arrays):
        raise InputError(
            f"CLIP gave an embedding that is not finite in the batch that starts with {samples[0].name}. "
            "Check its weights and its precision."
        )
    return arrays


def _array_path(folder: Path, kind: str, label: str) -> Path:
    return folder / kind / f"{kind}_{label}.npy"


def _metadata_path(folder: Path, label: str) -> Path:
    return folder / "metadata" / f"metadata_{label}.parquet"


def _write_file(
    folder: Path,
    label: str,
    arrays: list[np.ndarray],
    texts: list[tuple[str, str | None]],
    has_captions: bool,
) -> None:
    """The metadata goes last: it marks the file as done."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    def column(index: int) -> Any:
        return pa.array([storable(text[index] or "") for text in texts], pa.string())

    for kind, array in zip(KINDS, arrays, strict=False):
        with atomic_path(_array_path(folder, kind, label)) as draft:
            np.save(draft, array)
    columns = {KEY_COLUMN: column(0)} | ({CAPTION_COLUMN: column(1)} if has_captions else {})
    with atomic_path(_metadata_path(folder, label)) as draft:
        pq.write_table(pa.table(columns), draft)
