"""The files of stored embeddings: img_emb/, text_emb/ and metadata/, file for file, and our manifest."""

import json
from pathlib import Path
from typing import NamedTuple

from diffusion_core.errors import InputError
from diffusion_core.files import write_json
from diffusion_core.versions import check_stamp, stamp

from ..files.names import base_name
from ..files.storage import Missing, find_in, read_bytes
from .metadata import KEY_COLUMN, read_footer

FORMAT_VERSION = 1
MANIFEST = "embeddings.json"
IMAGES, TEXTS, METADATA = "img_emb", "text_emb", "metadata"
SUFFIXES = {IMAGES: ".npy", TEXTS: ".npy", METADATA: ".parquet"}
MAX_FILE_ROWS = 16_384
"""The most rows in a file that we write."""


class Manifest(NamedTuple):
    clip_identity: str
    data_fingerprint: str
    files: int


class Files(NamedTuple):
    images: list[str]
    texts: list[str]
    metadata: list[str]


def find_files(root: str) -> Files:
    return Files(*(find_in(f"{root}/{kind}", f"*{suffix}") for kind, suffix in SUFFIXES.items()))


def find_files_apart(images: str, texts: str | None, metadata: str | None) -> Files:
    def find(folder: str | None, kind: str) -> list[str]:
        urls = find_in(folder, f"*{SUFFIXES[kind]}") if folder else []
        if folder and not urls:
            raise InputError(f"Found no {SUFFIXES[kind]} files in {folder}. Check the path.")
        return urls

    return Files(find(images, IMAGES), find(texts, TEXTS), find(metadata, METADATA))


def path_of(root: Path, kind: str, label: str) -> Path:
    return root / kind / f"{kind}_{label}{SUFFIXES[kind]}"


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
        return Manifest(*(record[name] for name in Manifest._fields))
    except Missing:
        return None
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError) as error:
        raise InputError(f"{url} is damaged ({error}). Delete the folder and embed again.") from error
