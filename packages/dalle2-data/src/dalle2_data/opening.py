"""Finding out what kind of data was given, and opening it."""

import os
import posixpath
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from diffusion_core.errors import InputError
from diffusion_core.files import PathLike

from .embeddings.joins import open_join
from .embeddings.metadata import KEY_COLUMN
from .embeddings.store import IMAGES, TEXTS, StoredEmbeddings, find_files_apart, keyed_root, read_manifest
from .files.images import RULES, Fit, Rules
from .files.names import as_url, is_local, is_notice, is_parquet, is_pipe, natural_order
from .files.storage import Data, find_in, find_shards, names_shards, shards_in
from .folders import tables
from .folders.captions import find_samples
from .folders.first_rules import first_samples
from .folders.side_files import TABLE_EXTENSIONS
from .folders.store import Folder, Listing, list_folder
from .layouts.splits import Splits, keep_split, splits_of_files
from .parquet.files import find_parquet, holding_images
from .parquet.store import Parquet
from .problems import MAX_BAD_SHARE, Problems
from .reading import UNUSED, CaptionLines, Captions, Reading
from .shards.arrays import ShardArrays
from .shards.store import Shards
from .source import Source
from .store import Store


@dataclass
class ShardList:
    """Shards that are yet to be opened, together with their embeddings."""

    urls: list[str]
    left_out: str = ""
    beside: Sequence[str] = ()
    """The tables and other files in their folder that could hold captions."""


def open_source(
    data: Data | object,
    *,
    captions: Captions = "auto",
    image_embeddings: PathLike | None = None,
    text_embeddings: PathLike | None = None,
    metadata: PathLike | None = None,
    index_width: int | None = None,
    max_bad_share: float = MAX_BAD_SHARE,
    image_column: str | None = None,
    caption_column: str | None = None,
    caption_lines: CaptionLines = "auto",
    split: str | None = None,
    fit: Fit = "crop",
    rules: Rules = RULES,
) -> Source:
    """Open a folder of images, a caption table, WebDataset shards, Parquet, stored embeddings or a data set.

    A data set is a map-style one of (image, caption), a Hugging Face data set or a webdataset pipeline.

    `captions` overrides the search for captions: "folders" takes each image's folder name, and "none"
    ignores them. `image_embeddings` and `text_embeddings` are folders of one `.npy` file for each shard,
    whose row is given by the last `index_width` digits of a key; or clip-retrieval's output. When
    `data` is a folder of `.npy` files, `metadata` (Parquet) and `text_embeddings` pair up with them file
    for file. Reading stops once more than `max_bad_share` of the samples are unusable.

    `image_column` and `caption_column` name a column, a JSON key or a shard's member where several could
    be meant. `caption_lines` makes a text of several lines one caption ("joined"), keeps its "first" line,
    or makes a sample of "each". `split` is the name of a split, or "all"; by default the test and validation
    splits are left out. `fit` crops or pads images of another shape. `rules=1` reads as version 0.1 did.
    """
    reading = Reading(captions, image_column, caption_column, caption_lines, split, rules)
    if not 0 <= max_bad_share <= 1:
        raise InputError(f"max_bad_share is {max_bad_share}, but must be from 0 to 1.")
    # `place` is a folder or a table. It is None if `data` names shards outright, or is a Python object.
    place = as_url(data) if isinstance(data, str | os.PathLike) and not names_shards(as_url(data)) else None
    problems = Problems(max_bad_share)
    folders = image_embeddings, text_embeddings, metadata
    images, texts, records = (as_url(folder) if folder else None for folder in folders)

    if records or (texts and not images and place and find_in(place, "*.npy") and not shards_in(place, "*")):
        if not place or images or index_width is not None or reading.choices:
            raise InputError(
                "Stored embeddings are a folder of .npy files, and take only metadata and text_embeddings. "
                "Leave the rest out."
            )
        return Source(StoredEmbeddings(place, problems, find_files_apart(place, texts, records)), rules=rules)

    def open_store(reading: Reading, problems: Problems) -> tuple[Store, str | None]:
        found = _look_at(place, reading, problems) if place else _open_other(data, reading, problems)
        is_beside = place and isinstance(found, ShardList) and not (images or texts)
        folders = _embeddings_beside(place) if place and is_beside else (images, texts)
        return _with_embeddings(found, *folders, index_width, reading, problems)

    store, keyed = open_store(reading, problems)
    made_for = (
        manifest.data_fingerprint if keyed and (manifest := read_manifest(keyed)) else store.fingerprint
    )
    if made_for != store.fingerprint and rules > 1 and isinstance(store, Folder | Shards):
        with suppress(InputError):  # Embeddings that version 0.1 wrote belong to the samples that it found.
            earlier, _ = open_store(replace(reading, rules=1), Problems(max_bad_share))
            store, rules = (earlier, 1) if earlier.fingerprint == made_for else (store, rules)
    return Source(store, open_join(store, keyed) if keyed else None, fit=fit, rules=rules)


def _with_embeddings(
    found: Store | ShardList,
    images: str | None,
    texts: str | None,
    index_width: int | None,
    reading: Reading,
    problems: Problems,
) -> tuple[Store, str | None]:
    """The store, and the folder of embeddings that are joined to it by their keys."""
    keyed = keyed_root(images, texts)
    per_shard = bool(images or texts) and not keyed
    if index_width is not None and keyed:  # The predecessor's configs always have one.
        warnings.warn(
            "index_width is not used: these embeddings are matched by their metadata.", stacklevel=4
        )
    elif index_width is not None and not (per_shard and isinstance(found, ShardList)):
        raise InputError("index_width applies only to shards with one embedding file each. Leave it out.")

    if isinstance(found, ShardList):
        _refuse_folder_names(reading, "Shards have")
        arrays = ShardArrays(found.urls, images, texts, index_width) if per_shard else None
        shards = Shards(found.urls, problems, arrays, reading, found.left_out)
        for name in found.beside if reading.captions == "auto" and not shards.has_captions else ():
            problems.warn(name, UNUSED)
        return shards, keyed
    if per_shard or (keyed and not found.has_images):
        raise InputError(
            f"The embeddings in {images or texts} cannot be matched to {found.location}. That takes "
            f"pictures, and either shards or a metadata folder with an {KEY_COLUMN} column."
        )
    return found, keyed


def _refuse_folder_names(reading: Reading, kind_has: str) -> None:
    if reading.captions == "folders":
        raise InputError(f"{kind_has} no folder names to take captions from. Leave that option out.")


def _open_other(data: Any, reading: Reading, problems: Problems) -> Store | ShardList:
    """The files that `data` names, or else a store of the Python object that it is."""
    if hasattr(data, "itertuples"):  # A pandas data frame, which iterates over its column names.
        data = data.to_dict("records")
    first = [data]
    if isinstance(data, Collection | Iterator) and not isinstance(data, str | Mapping):
        items = iter(data)
        first = list(islice(items, 1))
        data = chain(first, items) if items is data else data
    if first and isinstance(first[0], str | os.PathLike):
        return _open_files([data] if data is first[0] else list(data), reading, problems)
    _refuse_folder_names(reading, "A Python data set has")
    from .objects.store import open_object  # It imports torch.

    return open_object(data, reading, problems)


def _open_files(data: Sequence[PathLike], reading: Reading, problems: Problems) -> Store | ShardList:
    """Shards or Parquet files, given by their names, by a pattern or by a remote folder."""
    places = list(map(as_url, data))
    try:
        if is_pipe(places[0]) or not is_parquet(places[0]):
            return _shard_list(find_shards(data), places, reading)
    except InputError as error:
        # Its subclasses say that the place could not be read.
        if type(error) is not InputError or not (urls := find_parquet(data)):
            raise
    else:
        if not (urls := find_parquet(data)):
            raise InputError(f"Found no Parquet files in {places[0]}. Check the path.")
    return _open_parquet(urls, places, reading, problems)


def _splits(urls: list[str], places: list[str], reading: Reading) -> Splits:
    """By the names below what the files have in common. Files that the user listed are all meant."""
    is_listed = len(places) > 1 or "{" in places[0] or is_pipe(places[0])
    if reading.rules == 1 or (is_listed and reading.split is None):
        return dict.fromkeys(urls)
    common = posixpath.commonprefix([*urls, f"{places[0]}/"]).rpartition("/")[0]
    splits = splits_of_files([url[len(common) :] for url in urls], reading.split)
    return dict(zip(urls, splits.values(), strict=True))


def _shard_list(
    urls: list[str], places: list[str], reading: Reading, beside: Sequence[str] = ()
) -> ShardList:
    return ShardList(*keep_split(_splits(urls, places, reading), reading.split, places[0]), beside)


def _open_parquet(urls: list[str], places: list[str], reading: Reading, problems: Problems) -> Parquet:
    _refuse_folder_names(reading, "Parquet files have")
    return Parquet(_splits(urls, places, reading), reading, problems)


def _look_at(place: str, reading: Reading, problems: Problems) -> Store | ShardList:
    if is_local(place) and not Path(place).exists():
        raise InputError(f"{place} does not exist. Check the path.")
    if is_local(place) and not Path(place).is_dir():
        if is_parquet(place) and Path(place).is_file() and holding_images([place])[1]:
            return _open_parquet([place], [place], reading, problems)
        return _open_table(Path(place), reading, problems)
    root = place.removesuffix(f"/{IMAGES}")
    if (
        not is_parquet(root)
        and not shards_in(root, "*")
        and (find_in(root, f"{IMAGES}/*.npy") or read_manifest(root))
    ):
        reading.refuse(f"{root} holds stored embeddings, whose captions are fixed", *reading.choices)
        return StoredEmbeddings(root, problems)
    return (
        _open_folder(place, reading, problems) if is_local(place) else _open_files([place], reading, problems)
    )


def _open_folder(place: str, reading: Reading, problems: Problems) -> Store | ShardList:
    listing = list_folder(Path(place), problems, reading.rules)
    if len(listing.shards) >= max(1, len(listing.images)):
        for name in listing.images:
            problems.note(name, "lies beside the shards, so it is left out")
        urls = [f"{place}/{name}" for name in sorted(listing.shards, key=natural_order)]
        return _shard_list(urls, [place], reading, _beside_shards(listing))
    names = sorted(filter(is_parquet, listing.tables), key=natural_order) if reading.rules > 1 else []
    urls, rows = holding_images([f"{place}/{name}" for name in names])
    if rows > len(listing.images):
        for name in listing.images:
            problems.note(name, "lies beside the Parquet files, so it is left out")
        return _open_parquet(urls, [place], reading, problems)
    for name in listing.shards:
        problems.warn(name, "is an archive among loose pictures, so it is left out")
    return _open_listing(listing, reading, problems)


def _beside_shards(listing: Listing) -> list[str]:
    """img2dataset's statistics and tables only repeat what the shards hold."""
    stats = {name for name in listing.tables if name.endswith("_stats.json")}
    own = stats | {name.replace("_stats.json", ".parquet") for name in stats}
    names = [*listing.tables, *listing.sidecars, *listing.others]
    return [
        name for name in names if name not in own and not is_notice(name) and not name.startswith("metadata/")
    ]


def _open_table(path: Path, reading: Reading, problems: Problems) -> Folder:
    if not path.is_file() or tables.kind_of(path.name) not in TABLE_EXTENSIONS:
        raise InputError(
            f"{path} is neither a caption table (CSV, TSV, JSON, Parquet or text) nor a .tar shard. "
            "Give the folder of pictures, and unpack any archive first."
        )
    if reading.captions != "auto":
        raise InputError(f"{path} is a caption table. To take captions from elsewhere, give the folder.")
    root = path.parent.parent if path.parent.name == "annotations" else path.parent  # COCO's layout
    listing = list_folder(root, problems, reading.rules)
    return _open_listing(listing, reading, problems, path.relative_to(root).as_posix())


def _open_listing(listing: Listing, reading: Reading, problems: Problems, table: str | None = None) -> Folder:
    find = first_samples if reading.rules == 1 else find_samples
    return Folder(listing, find(listing, reading, problems, table), problems)


def _embeddings_beside(folder: str) -> tuple[str | None, str | None]:
    def holding(kind: str, *loose_names: str) -> str | None:
        if find_in(folder, f"{kind}/*.npy"):
            return f"{folder}/{kind}"
        return folder if any(find_in(folder, f"{name}.npy") for name in loose_names) else None

    return holding(IMAGES, f"{IMAGES}_*", "[0-9]*"), holding(TEXTS, f"{TEXTS}_*")
