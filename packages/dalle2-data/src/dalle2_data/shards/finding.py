"""The shards that a path, folder, glob, brace range, URL or `pipe:` command stands for."""

import os
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from braceexpand import braceexpand

from diffusion_core.errors import InputError
from diffusion_core.files import PathLike

from ..files.names import as_url, is_local, is_pipe, is_shard, is_web
from ..files.storage import Missing, find, find_in

Data = PathLike | Sequence[PathLike]

MAX_SHARDS = 1_000_000


def find_shards(data: Data) -> list[str]:
    places = [as_url(place) for place in ([data] if isinstance(data, str | os.PathLike) else data)]
    shards = []
    for place in places:
        found = [shard for pattern in _expand(place) for shard in _shards_at(pattern)]
        if not is_pipe(place) and any(map(is_pipe, found)):
            raise InputError(f"{place!r} hides a command. One runs only if what you give starts with pipe:.")
        shards += found
    if not shards:
        raise InputError(
            f"Found no .tar shards in {', '.join(places[:3]) or 'an empty list'}. Check the path."
        )
    return list(dict.fromkeys(shards))


def names_shards(place: str) -> bool:
    """Whether `place` is a shard or a pattern of shards, rather than a folder or a table."""
    if _is_literal(place):
        return Path(place).is_file() and is_shard(place)
    return is_pipe(place) or is_shard(place) or any(sign in place for sign in "*?[{")


def shards_in(folder: str, pattern: str) -> list[str]:
    candidates = find_in(folder, f"{pattern}.[tT]*[rRzZ]")  # The glob leaves out the many images.
    return list(filter(is_shard, candidates))


def _is_literal(place: str) -> bool:
    return is_local(place) and os.path.exists(place)  # noqa: PTH110 (Path.exists raises on long names)


def _expand(place: str) -> list[str]:
    if _is_literal(place):
        return [place]
    try:
        places = list(islice(braceexpand(place, escape=False), MAX_SHARDS + 1))
    except ValueError:
        raise InputError(f"The braces in {place} do not match. Write a range like {{00..99}}.tar.") from None
    if len(places) > MAX_SHARDS:
        raise InputError(f"{place} stands for more than {MAX_SHARDS:,} shards. Narrow the range.")
    return places


def _shards_at(place: str) -> list[str]:
    if _is_literal(place):
        return shards_in(place, "**/*") if Path(place).is_dir() else [place]
    wildcards = "*" if is_web(place) else "*?["  # In a web address a question mark starts the query.
    if not is_pipe(place) and any(sign in place for sign in wildcards):
        return list(filter(is_shard, find(place)))
    if is_local(place):
        raise Missing(f"{place} does not exist. Check the path.")
    return [place] if is_pipe(place) or is_shard(place) else shards_in(place, "**/*")
