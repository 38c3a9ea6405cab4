"""The samples of a folder: which of its images are read, and with which captions."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from ..files.names import without_suffix
from ..files.text import tidy_caption
from ..layouts.columns import Certainty
from ..layouts.helpers import IS_HELPER, is_plain_name
from ..layouts.splits import choose_splits, leaving_out
from ..layouts.words import PLAIN_FOLDER, words_in
from ..problems import Problems
from ..reading import CAPTION_CHOICES, Reading
from .search import Search
from .store import Found, Listing, Samples

# kohya's number of repeats, as in 30_cat, or the number of a class, as in 001.Albatross.
FOLDER_NUMBER = re.compile(r"\d{1,3}[_.](?=\D)")
REPEATS = re.compile(r"[1-9]\d{0,2}_\D")
VARIANT_ENDING = re.compile(r"[-_. ][^\W\d_]+$")
PRIOR_WORDS = frozenset({"reg", "regularization", "regularisation"})
MAX_MISSING_NAMED = 1000
MAX_LEFT_OUT = 10
"""Folders with no captions may hold this many times the captioned images before they count as a fault."""


def find_samples(listing: Listing, reading: Reading, problems: Problems, table: str | None = None) -> Samples:
    search = Search(listing, reading, problems, table)
    found = search.run()
    everything = sorted({*listing.images, *found.captions})
    splits = {image: found.splits.get(image) or search.folder_splits.get(image) for image in everything}
    helpers = search.helpers - found.captions.keys()
    counts = Counter(splits[image] for image in (found.captions if table else splits.keys() - helpers))
    kept = choose_splits(counts, reading.split, str(listing.root))
    images = [image for image in everything if splits[image] in kept and image not in helpers]
    for image in sorted(image for image in helpers if splits[image] in kept):
        problems.note(image, IS_HELPER)

    is_chosen = table or reading.image_column
    if found.certainty >= Certainty.WORD and not is_chosen and _have_meaning(images):
        found = Found()
    lacking = {image for image in images if image not in found.captions}
    is_bare = len(lacking) == len(images)
    if reading.captions == "auto" and (lacking or is_bare):
        search.raise_if_refused(found, is_bare)
    if table or not is_bare or not lacking.isdisjoint(found.faults):
        _note_missing(found, kept, problems)
        samples = _captioned(images, found, kept, problems)
    else:
        reading.refuse(f"no captions were found in {listing.root}", "image_column", *CAPTION_CHOICES)
        has_names = reading.captions == "folders" or (reading.captions == "auto" and _have_meaning(images))
        samples = _from_folder_names(listing, images) if has_names else Samples(images)
        if reading.captions == "auto" and not has_names:
            _note_passed_over(images, problems)
        if found.captions:
            problems.warn(
                next(iter(found.origins)), "has captions only for a split that is not read; see --split"
            )
    if reading.captions == "auto":
        search.note_unused(found, lacking, kept)
    samples.left_out = leaving_out(counts.keys() - kept)
    return samples


def _captioned(
    images: Sequence[str], found: Found, kept: Collection[str | None], problems: Problems
) -> Samples:
    pairs = [(image, caption) for image in images for caption in sorted(set(found.captions.get(image, ())))]
    lacking = [image for image in images if image not in found.captions]
    known = [*found.captions, *found.faults] if lacking else []
    folders, stems = set(map(_folder, known)), set(map(without_suffix, known))
    apart = {image for image in lacking if _folder(image) not in folders}
    unexplained = sum(PRIOR_WORDS.isdisjoint(words_in(_folder(image))) for image in apart)
    if found.from_side_files and unexplained > MAX_LEFT_OUT * len(known):
        apart = set()
    bad = 0
    for image in lacking:
        if image in apart:
            problems.warn(image, "lies in a folder with no captions, so it is left out")
        elif image not in found.faults and VARIANT_ENDING.sub("", without_suffix(image)) in stems:
            problems.note(image, IS_HELPER)
        elif image in found.faults or found.from_side_files or bad < len(found.missing):
            # A row with no image and an image with no row suggest a wrong name, not a partial download.
            problems.skip(image, found.faults.get(image, "has no caption"))
            bad += 1
        else:
            problems.note(image, "is in no caption table, so it is left out")
    origins = [origin for origin, split in found.origins.items() if split in (None, *kept)]
    if found.certainty == Certainty.NUMBER:
        problems.warn(next(iter(found.origins)), "gives class numbers as captions; write their names instead")
    return Samples.of(pairs, ", ".join(origins[:3]) + (", ..." if origins[3:] else ""), bad)


def _note_missing(found: Found, kept: Collection[str | None], problems: Problems) -> None:
    """A table often lists more than was downloaded, so this stops nothing."""
    rows = dict.fromkeys((table, file) for table, file, split in found.missing if split in (None, *kept))
    if len(rows) > MAX_MISSING_NAMED:
        for table, count in Counter(table for table, _ in rows).items():
            problems.note(table, f"lists pictures that are not here ({count:,} of them)")
        return
    for table, file in rows:
        if file:
            problems.note(file, f"is in a caption table, but not found ({table})")
        else:
            problems.note(table, "has a caption with no file name")


def _folder(image: str) -> str:
    return image.rpartition("/")[0]


def folder_name(image: str) -> str:
    return _folder(image).rpartition("/")[2]


def _have_meaning(images: Collection[str]) -> bool:
    names = set(map(folder_name, images))
    if len(names) > 3:  # Among several classes, it is the vehicle.
        names.discard("train")
    if any(map(PLAIN_FOLDER.fullmatch, names)) or all(map(_is_role, names)):
        return False
    return len(names) > 1 or all(map(REPEATS.match, names))


def _note_passed_over(images: Collection[str], problems: Problems) -> None:
    """One stray image, or one folder such as 2024/, is enough to keep class names from being captions."""
    plain = [image for image in images if PLAIN_FOLDER.fullmatch(folder_name(image))]
    if plain and 2 * len(plain) < len(images) and _have_meaning(set(images).difference(plain)):
        problems.warn(
            plain[0],
            "is in no folder with a class's name, so no folder names are captions; "
            "move it, or give --captions folders",
        )


def _is_role(name: str) -> bool:
    return is_plain_name(name) or name.lower() in ("source", "input")


def _from_folder_names(listing: Listing, images: Sequence[str]) -> Samples:
    folders = [folder_name(image) or listing.root.name for image in images]
    if all(map(FOLDER_NUMBER.match, set(folders))):
        folders = [FOLDER_NUMBER.sub("", folder, count=1) for folder in folders]
    captions = [tidy_caption(folder.replace("_", " ")) for folder in folders]
    return Samples(list(images), captions, "folder names")
