"""Telling the kinds of data apart."""

from pathlib import Path

from diffusion_core.errors import InputError
from diffusion_core.files import PathLike

from .captions import find_captions
from .folders import Folder
from .listing import list_folder
from .problems import Problems
from .source import Source
from .storage import as_url


def open_source(data: PathLike) -> Source:
    problems, root = Problems(), Path(as_url(data))
    if not root.is_dir():
        raise InputError(f"{root} does not exist. Check the path.")
    listing = list_folder(root, problems)
    return Source(Folder(listing, find_captions(listing, problems), problems))
