"""Masks, depth maps and other images that only accompany another image."""

import re
from collections import Counter
from collections.abc import Collection
from functools import cache

from ..files.images import is_image_name
from ..files.names import without_suffix
from .splits import SPLIT_WORDS
from .words import PLAIN_WORDS, words_in

HELPER_WORDS = frozenset(
    {"mask", "masks", "masklabel", "alpha", "matte", "mattes", "trimap", "trimaps", "annotations", "labels"}
    | {"seg", "segmentation", "segmentations", "depth", "normal", "normals", "canny", "edge", "edges", "pose"}
    | {"control", "conditioning", "condition", "cond", "condlabel", "hint", "guide", "source", "input"}
    | {"thumb", "thumbs", "thumbnail", "thumbnails", "label"}
)
HELPER_ENDING = re.compile(rf"(?i)[-_. ]({'|'.join(sorted(HELPER_WORDS))})$")
IMAGE_ENDING = re.compile(r"(?i)[-_. ](image|img|rgb|colou?r|photo|sat|target)$")
IS_HELPER = "is a mask or another helper of a picture with its name, so it is left out"


def is_helper_name(name: str) -> bool:
    return not HELPER_WORDS.isdisjoint(words_in(name))


def is_plain_name(name: str) -> bool:
    return all(word in PLAIN_WORDS or word in SPLIT_WORDS for word in words_in(name))


def find_copies(images: Collection[str]) -> set[str]:
    """The HEIC and SVG files that lie beside a JPEG or PNG of the same name."""
    others = {image for image in images if not is_image_name(image, rules=1)}
    stems = {without_suffix(image) for image in images if image not in others} if others else set()
    return {image for image in others if without_suffix(image) in stems}


def find_helpers(images: Collection[str]) -> set[str]:
    """A name is not enough, since "mask" may be a class: the image that is helped must be there too."""
    helped = {image: stem for image in images if (stem := _helped_stem(image))}
    stems = set(map(without_suffix, images)) if helped else set()
    stems |= {IMAGE_ENDING.sub("", stem) for stem in stems}
    return {image for image, stem in helped.items() if stem in stems} | _in_folders(images)


def _helped_stem(image: str) -> str | None:
    ending = HELPER_ENDING.search(stem := without_suffix(image))
    return stem[: ending.start()] if ending else None


def _in_folders(images: Collection[str]) -> set[str]:
    """`masks/a/1.png` helps `images/a/1.jpg`, but `normal/1.png` does not help `pneumonia/1.png`."""

    @cache
    def read(folder: str) -> tuple[bool, tuple[str, ...]]:
        names = folder.split("/")
        telling = tuple(name for name in names if not is_plain_name(name) and not is_helper_name(name))
        return any(map(is_helper_name, names)), telling

    def identity(image: str) -> tuple[tuple[str, ...], str]:
        folder, _, name = image.rpartition("/")
        return read(folder)[1], IMAGE_ENDING.sub("", HELPER_ENDING.sub("", without_suffix(name)))

    suspects = {image: folder for image in images if read(folder := image.rpartition("/")[0])[0]}
    if not suspects:
        return set()
    others = {identity(image) for image in images if image not in suspects}
    sizes = Counter(suspects.values())
    twins = Counter(folder for image, folder in suspects.items() if identity(image) in others)
    return {image for image, folder in suspects.items() if 2 * twins[folder] > sizes[folder]}
