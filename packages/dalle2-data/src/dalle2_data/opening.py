"""Finding out what kind of data was given, and opening it."""

import os
from collections.abc import Collection, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal, get_args

from diffusion_core.errors import InputError, unknown_name
from diffusion_core.files import PathLike

from .embeddings.files import KEY_COLUMN
from .embeddings.joins import open_join
from .embeddings.store import IMAGES, TEXTS, StoredEmbeddings, find_files_apart, keyed_root, read_manifest
from .files.names import as_url, is_local, natural_order
from .files.storage import Data, find_in, find_shards, names_shards, shards_in
from .folders import tables
from .folders.captions import find_captions, from_folder_names, from_tables
from .folders.store import Folder, list_folder
from .problems import MAX_BAD_SHARE, Problems
from .shards.arrays import ShardArrays
from .shards.store import Shards
from .source import Source
from .store import Store

Captions = Literal["auto", "folders", "none"]


def open_source(
    data: Data | object,
    *,
    captions: Captions = "auto",
    image_embeddings: PathLike | None = None,
    text_embeddings: PathLike | None = None,
    metadata: PathLike | None = None,
    index_width: int | None = None,
    max_bad_share: float = MAX_BAD_SHARE,
) -> Source:
    """Open a folder of images, a caption table, WebDataset shards, stored embeddings or a data set.

    A data set is a map-style one of (image, caption), a Hugging Face data set or a webdataset pipeline.

    `captions` overrides the search for captions: "folders" takes each image's folder name, and "none"
    ignores them. `image_embeddings` and `text_embeddings` are folders of one `.npy` file for each shard,
    whose row is given by the last `index_width` digits of a key; or clip-retrieval's output. When
    `data` is a folder of `.npy` files, `metadata` (Parquet) and `text_embeddings` pair up with them file
    for file. Reading stops once more than `max_bad_share` of the samples are unusable.
    """
    if captions not in get_args(Captions):
        raise InputError(unknown_name("captions mode", captions, get_args(Captions)))
    if not 0 <= max_bad_share <= 1:
        raise InputError(f"max_bad_share is {max_bad_share}, but must be from 0 to 1.")
    # `place` is a folder or a table. It is None if `data` names shards outright, or is a Python object.
    place = as_url(data) if isinstance(data, str | os.PathLike) and not names_shards(as_url(data)) else None
    problems = Problems(max_bad_share)
    folders = image_embeddings, text_embeddings, metadata
    images, texts, records = (as_url(folder) if folder else None for folder in folders)

    if records or (texts and not images and place and find_in(place, "*.npy") and not shards_in(place, "*")):
        if not place or images or index_width is not None or captions != "auto":
            raise InputError(
                "Stored embeddings are a folder of .npy files, and take only metadata and text_embeddings. "
                "Leave the rest out."
            )
        return Source(StoredEmbeddings(place, problems, find_files_apart(place, texts, records)))

    found = _look_at(place, captions, problems) if place else _open_other(data, captions, problems)
    if place and isinstance(found, list) and not (images or texts):
        images, texts = _embeddings_beside(place)
    keyed = keyed_root(images, texts)
    per_shard = bool(images or texts) and not keyed
    if index_width is not None and not (per_shard and isinstance(found, list)):
        raise InputError("index_width applies only to shards with one embedding file each. Leave it out.")

    if isinstance(found, list):
        if captions == "folders":
            raise InputError("Shards have no folder names to take captions from. Leave that option out.")
        arrays = ShardArrays(found, images, texts, index_width) if per_shard else None
        found = Shards(found, problems, arrays, with_captions=captions == "auto")
    elif per_shard or (keyed and not found.has_images):
        raise InputError(
            f"The embeddings in {images or texts} cannot be matched to {place}. That takes "
            f"pictures, and either shards or a metadata folder with an {KEY_COLUMN} column."
        )
    return Source(found, open_join(found, keyed) if keyed else None)


def _open_other(data: Any, captions: Captions, problems: Problems) -> Store | list[str]:
    """The shards that `data` names, or else a store of the Python object that it is."""
    if hasattr(data, "itertuples"):  # A pandas data frame, which iterates over its column names.
        data = data.to_dict("records")
    first = [data]
    if isinstance(data, Collection | Iterator) and not isinstance(data, str | Mapping):
        items = iter(data)
        first = list(islice(items, 1))
        data = chain(first, items) if items is data else data
    if first and isinstance(first[0], str | os.PathLike):
        return find_shards(data)
    if captions == "folders":
        raise InputError("A Python data set has no folder names for captions. Leave that option out.")
    from .objects.store import open_object  # It imports torch.

    return open_object(data, captions == "auto", problems)


def _look_at(place: str, captions: Captions, problems: Problems) -> Store | list[str]:
    """A store, or else the shards to make one from."""
    if is_local(place) and not Path(place).exists():
        raise InputError(f"{place} does not exist. Check the path.")
    if is_local(place) and Path(place).is_file():
        return _open_table(Path(place), captions, problems)
    root = place.removesuffix(f"/{IMAGES}")
    if not shards_in(root, "*") and (find_in(root, f"{IMAGES}/*.npy") or read_manifest(root)):
        if captions != "auto":
            raise InputError(
                f"{root} holds stored embeddings, whose captions are fixed. Leave that option out."
            )
        return StoredEmbeddings(root, problems)
    return _open_folder(place, captions, problems) if is_local(place) else find_shards(place)


def _open_folder(place: str, captions: Captions, problems: Problems) -> Folder | list[str]:
    listing = list_folder(Path(place), problems)
    if len(listing.shards) >= max(1, len(listing.images)):
        for name in listing.images:
            problems.note(name, "lies beside the shards, so it is left out")
        return [f"{place}/{name}" for name in sorted(listing.shards, key=natural_order)]
    for name in listing.shards:
        problems.note(name, "is an archive among loose pictures, so it is left out")
    if captions == "auto":
        return Folder(listing, find_captions(listing, problems), problems)
    return Folder(listing, from_folder_names(listing) if captions == "folders" else None, problems)


def _open_table(path: Path, captions: Captions, problems: Problems) -> Folder:
    if path.suffix[1:].lower() not in (*tables.EXTENSIONS, "txt"):
        raise InputError(f"{path} is neither a caption table nor a .tar shard. Give the folder of pictures.")
    if captions != "auto":
        raise InputError(f"{path} is a caption table. To take captions from elsewhere, give the folder.")
    root = path.parent.parent if path.parent.name == "annotations" else path.parent  # COCO's layout
    listing = list_folder(root, problems)
    table = {path.relative_to(root).as_posix(): tables.read_table(path, problems)}
    return Folder(listing, from_tables(listing, table, problems), problems)


def _embeddings_beside(folder: str) -> tuple[str | None, str | None]:
    def holding(kind: str, *loose_names: str) -> str | None:
        if find_in(folder, f"{kind}/*.npy"):
            return f"{folder}/{kind}"
        return folder if any(find_in(folder, f"{name}.npy") for name in loose_names) else None

    return holding(IMAGES, f"{IMAGES}_*", "[0-9]*"), holding(TEXTS, f"{TEXTS}_*")
