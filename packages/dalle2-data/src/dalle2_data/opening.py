"""Telling the kinds of data apart."""

import os
from pathlib import Path
from typing import Literal, get_args

from diffusion_core.errors import InputError, unknown_name
from diffusion_core.files import PathLike

from .embeddings.joins import open_join
from .embeddings.store import KEY_COLUMN, StoredEmbeddings, read_footer, read_manifest
from .files.names import as_url, base_name, is_local, natural_order
from .files.storage import find_in
from .folders import tables
from .folders.captions import find_captions, from_folder_names, from_tables
from .folders.listing import Listing, list_folder
from .folders.store import Folder
from .problems import MAX_BAD_SHARE, Problems
from .shards.arrays import ShardArrays
from .shards.finding import Data, find_shards, names_shards, shards_in
from .shards.store import Shards
from .source import Source
from .store import Store

Captions = Literal["auto", "folders", "none"]


def open_source(
    data: Data,
    *,
    captions: Captions = "auto",
    image_embeddings: PathLike | None = None,
    text_embeddings: PathLike | None = None,
    metadata: PathLike | None = None,
    index_width: int | None = None,
    max_bad_share: float = MAX_BAD_SHARE,
) -> Source:
    """Open a folder of pictures, a caption table, WebDataset shards or stored embeddings.

    `captions` overrides the search for captions: "folders" takes each picture's folder name, and "none"
    ignores them. `image_embeddings` and `text_embeddings` are folders of one `.npy` file for each shard,
    whose row is given by the last `index_width` digits of a key; or clip-retrieval's output. When
    `data` is a folder of `.npy` files, `metadata` (Parquet) and `text_embeddings` pair up with them file
    for file. Reading stops once more than `max_bad_share` of the samples are unusable.
    """
    if captions not in get_args(Captions):
        raise InputError(unknown_name("captions mode", captions, get_args(Captions)))
    if not 0 <= max_bad_share <= 1:
        raise InputError(f"max_bad_share is {max_bad_share}, but must be from 0 to 1.")
    problems = Problems(max_bad_share)
    folders = [None if place is None else as_url(place) for place in (image_embeddings, text_embeddings)]
    place = as_url(data) if isinstance(data, str | os.PathLike) else ""
    if metadata is not None or (folders[1] and not folders[0] and _holds_only_arrays(place)):
        if folders[0] or index_width is not None or captions != "auto":
            raise InputError("Stored embeddings take only metadata and text_embeddings. Leave the rest out.")
        return Source(
            StoredEmbeddings(place, problems, apart=(folders[1], as_url(metadata) if metadata else None))
        )
    found = _find(data, place, captions, problems)

    if isinstance(found, Store):
        store, joined = found, keyed_folder(*folders)
        if any(folders) and not (joined and store.has_images):
            raise InputError(
                f"The embeddings in {folders[0] or folders[1]} cannot be matched to {place}. That takes "
                f"pictures, and either shards or a metadata folder with an {KEY_COLUMN} column."
            )
    else:
        if captions == "folders":
            raise InputError("Shards have no folder names to take captions from. Leave that option out.")
        if not any(folders) and place and not names_shards(place):
            folders = _embeddings_beside(place)
        joined = keyed_folder(*folders)
        arrays = (
            ShardArrays(found, folders[0], folders[1], index_width) if any(folders) and not joined else None
        )
        store = Shards(found, problems, arrays, with_captions=captions == "auto")
    if index_width is not None and not getattr(store, "arrays", None):
        raise InputError("index_width applies only to shards with one embedding file each. Leave it out.")
    return Source(store, open_join(store, joined) if joined else None)


def keyed_folder(image_folder: str | None, text_folder: str | None) -> str | None:
    """The clip-retrieval folder that these are, or lie in. Its file numbers are not those of shards."""

    def root_of(folder: str) -> str | None:
        root = folder.rpartition("/")[0] if base_name(folder) in ("img_emb", "text_emb") else folder
        metadata = find_in(root, "metadata/*.parquet")
        has_keys = metadata and KEY_COLUMN in read_footer(metadata[0])[1] and find_in(root, "img_emb/*.npy")
        return root if has_keys else None

    roots = {root_of(folder) for folder in (image_folder, text_folder) if folder}
    if len(roots) > 1:
        raise InputError(
            f"{image_folder} and {text_folder} order their rows differently. "
            "Give the img_emb and text_emb of one folder, or two folders of one file for each shard."
        )
    return roots.pop() if roots else None


def _find(data: Data, place: str, captions: Captions, problems: Problems) -> Store | list[str]:
    """A store, or else the shards to make one from."""
    path = Path(place)
    if not place or names_shards(place):
        return find_shards(data)
    if is_local(place) and not path.exists():
        raise InputError(f"{place} does not exist. Check the path.")
    if is_local(place) and path.is_file():
        return _open_table(path, captions, problems)
    root = place.removesuffix("/img_emb")
    if not shards_in(root, "*") and (find_in(root, "img_emb/*.npy") or read_manifest(root)):
        if captions != "auto":
            raise InputError(
                f"{root} holds stored embeddings, whose captions are fixed. Leave that option out."
            )
        return StoredEmbeddings(root, problems)
    if not is_local(place):
        return find_shards(place)

    listing = list_folder(path, problems)
    if len(listing.shards) >= max(1, len(listing.pictures)):
        for name in listing.pictures:
            problems.note(name, "lies beside the shards, so it is left out")
        return [f"{place}/{name}" for name in sorted(listing.shards, key=natural_order)]
    for name in listing.shards:
        problems.note(name, "is an archive among loose pictures, so it is left out")
    return _open_folder(listing, captions, problems)


def _open_folder(listing: Listing, captions: Captions, problems: Problems) -> Folder:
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
    return Folder(listing, from_tables(listing, [path.relative_to(root).as_posix()], problems), problems)


def _embeddings_beside(folder: str) -> list[str | None]:
    def holding(subfolder: str, *patterns: str) -> str | None:
        if find_in(folder, f"{subfolder}/*.npy"):
            return f"{folder}/{subfolder}"
        return folder if any(find_in(folder, pattern) for pattern in patterns) else None

    return [holding("img_emb", "img_emb_*.npy", "[0-9]*.npy"), holding("text_emb", "text_emb_*.npy")]


def _holds_only_arrays(place: str) -> bool:
    return bool(place and not names_shards(place) and find_in(place, "*.npy") and not shards_in(place, "*"))
