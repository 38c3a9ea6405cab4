"""Captions in text files beside the images."""

from collections import Counter
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

from ..files.names import without_suffix
from ..files.text import MAX_CAPTION_BYTES, decode_text, tidy_caption
from ..problems import Problems
from ..threads import in_parallel
from .listing import Captioned, Listing
from .matching import fold, unique

FILES_PER_TASK = 4096
USUAL_BYTES = 4096


def from_sidecars(listing: Listing, problems: Problems) -> Captioned | None:
    sidecars = _sidecar_of_each(listing)
    if not any(sidecars):
        return None
    owners, pairs = Counter(sidecars), []
    captions = _read_captions(listing.root, [name for name in owners if name])
    for image, sidecar in zip(listing.images, sidecars, strict=True):
        if sidecar is None:
            problems.skip(image, "has no caption file beside it")
        elif owners[sidecar] > 1:
            problems.skip(image, f"shares {sidecar} with another picture; name its caption {image}.txt")
        elif isinstance(caption := captions[sidecar], str):
            pairs.append((image, caption))
        else:
            problems.skip(image, f"its caption file {sidecar} is unusable ({caption})")
    note_strays((sidecar for sidecar in listing.sidecars if sidecar not in owners), problems)
    return Captioned(pairs, "the text files beside them", len(listing.images))


def note_strays(sidecars: Iterable[str], problems: Problems) -> None:
    for sidecar in sidecars:
        if not Path(sidecar).name.lower().startswith(("readme", "licen")):
            problems.note(sidecar, "is the caption of no picture beside it")


def _sidecar_of_each(listing: Listing) -> list[str | None]:
    exact = {without_suffix(name): name for name in listing.sidecars}
    loose = unique((fold(stem), name) for stem, name in exact.items())
    stems = set(map(without_suffix, listing.images))

    def sidecar_of(image: str) -> str | None:
        stem = without_suffix(image)
        found = exact.get(image) or exact.get(stem) or loose.get(fold(image)) or loose.get(fold(stem))
        belongs_to_another = found and without_suffix(found) != stem and without_suffix(found) in stems
        return None if belongs_to_another else found

    return list(map(sidecar_of, listing.images))


def _read_captions(root: Path, names: list[str]) -> dict[str, str | Exception]:
    """Read in threads, because a cold disk serves many requests almost as fast as one."""

    def read(name: str) -> str | Exception:
        try:
            return _read_caption(f"{root}/{name}")
        except (OSError, ValueError) as error:
            return error

    chunks = [names[start : start + FILES_PER_TASK] for start in range(0, len(names), FILES_PER_TASK)]
    results = in_parallel(lambda chunk: list(map(read, chunk)), chunks, threads=8)
    return dict(zip(names, chain.from_iterable(results), strict=True))


def _read_caption(path: str) -> str:
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (pathlib doubles the time to open a large folder)
        data = file.read(USUAL_BYTES)  # Asking for the limit at once would allocate it for each file.
        if len(data) == USUAL_BYTES:
            data += file.read(MAX_CAPTION_BYTES)
    if len(data) > MAX_CAPTION_BYTES:
        raise ValueError("it is larger than 1 MiB")
    if caption := tidy_caption(decode_text(data)):
        return caption
    raise ValueError("it is empty")
