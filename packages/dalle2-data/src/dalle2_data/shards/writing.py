"""Packing a data set into WebDataset shards, in img2dataset's layout."""

import hashlib
import math
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from diffusion_core.errors import InputError
from diffusion_core.files import PathLike, atomic_path, write_json
from diffusion_core.versions import stamp

from ..batches.order import Order, as_rows
from ..files.images import decode, encode_png
from ..files.storage import read_file
from ..files.text import storable
from ..source import Progress, Source
from ..store import Sample
from .counts import FORMAT_VERSION

MAX_SHARD_SIZE = 10_000  # A key has four digits for the sample, after five for the shard.
KEPT_FORMATS = {"JPEG": "jpg", "MPO": "jpg", "PNG": "png", "WEBP": "webp"}

Members = dict[str, Any]


def write_shards(
    source: Source, folder: PathLike, *, shard_size: int = 1000, workers: int = 0, progress: Progress = None
) -> int:
    """Write the usable samples of `source` into a new `folder`, shuffled, and return their number.

    The folder appears only once it is complete. `progress` is called with (done, total).
    """
    if not 1 <= shard_size <= MAX_SHARD_SIZE:
        raise InputError(f"The shard size is {shard_size}, but must be from 1 to {MAX_SHARD_SIZE:,}.")
    root, written = source._output_folder(folder).resolve(), 0
    samples = source._map(_members, _shuffled(source), source.count, workers, progress)
    try:
        if root.exists() and (root.is_file() or any(root.iterdir())):
            raise InputError(f"{folder} already holds something. Choose a new or empty folder.")
        with atomic_path(root) as draft:
            draft.mkdir()
            for number in range(math.ceil(source.count / shard_size)):
                written += _write_shard(draft / f"{number:05d}.tar", islice(samples, shard_size))
            if not written:
                raise source._store.nothing_usable()
    except OSError as error:
        raise InputError(f"Cannot write the shards to {folder}: {error}. Choose another folder.") from error
    return written


def _shuffled(source: Source) -> Order:
    """The captions of one image stay together, so that a split of the shards seldom parts them."""
    image_of_row = source._store.image_of_row
    if image_of_row is None:
        return Order(source._blocks, seed=[0])
    rows, places = as_rows(source._blocks[0]), np.random.default_rng(0).permutation(len(image_of_row))
    return Order([rows[np.argsort(places[image_of_row[rows]], kind="stable")]])


def _members(sample: Sample) -> Members:
    content = read_file(sample.image) if isinstance(sample.image, str) else sample.image
    facts = decode(content, needed_side=1).info  # A damaged file is found here.
    height, width = facts["full_size"]
    extension = KEPT_FORMATS.get(facts.get("format") or "") if isinstance(content, bytes) else None
    if isinstance(content, bytes) and not extension:
        image = decode(content, channels=4)
        content = image.convert("RGB") if image.getchannel("A").getextrema() == (255, 255) else image
    caption = sample.caption and storable(sample.caption)
    members = {
        extension or "png": content if isinstance(content, bytes) else encode_png(content),
        "txt": caption,
        "json": {"url": storable(sample.key), "caption": caption, "width": width, "height": height},
        "npy": sample.image_embed,
        "text_emb.npy": sample.text_embed,
    }
    return {name: value for name, value in members.items() if value is not None}


def _write_shard(path: Path, samples: Iterable[Members | None]) -> int:
    import pyarrow as pa
    import pyarrow.parquet as pq
    from webdataset import TarWriter

    records, count = [], 0
    with path.open("wb") as file, TarWriter(file, mtime=0) as tar:
        for count, members in enumerate(samples, 1):
            if members:
                key = f"{path.stem}{count - 1:04d}"
                members["json"] |= {"key": key, "status": "success"}
                records.append(members["json"])
                tar.write({"__key__": key, **members})
    pq.write_table(pa.Table.from_pylist(records), path.with_suffix(".parquet"))
    # The data's fingerprint is taken from the statistics, so they must change with the content.
    digest = hashlib.sha256()
    with path.open("rb") as written:
        while chunk := written.read(1 << 20):
            digest.update(chunk)
    stats = {
        "count": count,
        "successes": len(records),
        "failed_to_download": 0,
        "failed_to_resize": count - len(records),
        "status_dict": {"success": len(records)},
        "sha256": digest.hexdigest(),
    }
    write_json(path.with_name(f"{path.stem}_stats.json"), stats | stamp(FORMAT_VERSION, "dalle2_data"))
    return len(records)
