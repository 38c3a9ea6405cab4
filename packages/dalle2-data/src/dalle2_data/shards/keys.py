"""Which members of a shard are samples, and which sample each of the others belongs to."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from ..files.images import is_image_name
from ..files.names import extension_of, without_suffix
from ..folders.side_files import TEXT_EXTENSIONS, owners_elsewhere
from ..layouts.columns import Unclear, choose_image_column, listed
from ..layouts.helpers import find_copies, find_helpers
from ..reading import Reading

Keys = dict[str, tuple[str, str]]
"""The key of each member's sample, and what follows the key in its name."""


def find_keys(names: Sequence[str], reading: Reading, location: str) -> tuple[dict[str, str], Keys]:
    """The key of each image that is a sample, and the place of every member that belongs to one.

    A key is an image's name without its extension, so img.v1.jpg and img.v2.jpg are two samples. Where that
    leaves a caption without an image, the key ends at the first dot, as it does in webdataset.
    """
    images = [name for name in names if is_image_name(name, reading.rules)]
    if reading.rules > 1:
        images = _without_helpers(images, names, reading.image_column, location)
    samples = {image: without_suffix(image) for image in images}
    keys = _join(names, set(samples.values()))
    if reading.rules == 1 or not _strays(names, keys):
        return samples, keys

    captioned = {keys[name][0] for name in keys if extension_of(name) in TEXT_EXTENSIONS}
    groups = defaultdict(list)
    for image in images:
        groups[_first_dot(image)].append(image)
    for key in dict.fromkeys(map(_first_dot, _strays(names, keys))):
        if (group := groups[key]) and captioned.isdisjoint(map(without_suffix, group)):
            chosen = choose_image_column([image[len(key) + 1 :] for image in group], location)
            for image in group:
                del samples[image]
            samples[f"{key}.{chosen}"] = key
    keys = _join(names, set(samples.values()))

    taken = set(keys.values())  # An archive of a folder may keep its captions in another folder.
    for name, (image,) in owners_elsewhere(samples, _strays(names, keys), keys).items():
        if (place := (samples[image], f".{extension_of(name)}")) not in taken:
            taken.add(keys.setdefault(name, place))
    return samples, keys


def _join(names: Sequence[str], keys: Collection[str]) -> Keys:
    joined = {}
    for name in names:
        key = without_suffix(name)
        while key and key not in keys:
            key = without_suffix(key)
        if key:
            joined[name] = key, name[len(key) :]
    return joined


def _strays(names: Sequence[str], keys: Keys) -> list[str]:
    return [name for name in names if name not in keys and extension_of(name) in (*TEXT_EXTENSIONS, "json")]


def _first_dot(name: str) -> str:
    folder, slash, base = name.rpartition("/")
    return folder + slash + base.partition(".")[0]


def _without_helpers(images: list[str], names: Sequence[str], wanted: str | None, location: str) -> list[str]:
    if wanted and images:
        ending = f".{wanted.lstrip('.')}"
        if chosen := [
            name for name in images if name.endswith(ending) or without_suffix(name).endswith(ending)
        ]:
            return chosen
        members = dict.fromkeys(name[len(_first_dot(name)) + 1 :] for name in images)
        raise Unclear(f"{location} has no pictures called {wanted!r}. Choose from {listed(members)}.")
    texts = {without_suffix(name) for name in names if extension_of(name) in (*TEXT_EXTENSIONS, "json")}
    stems, helpers, copies = set(map(without_suffix, images)), find_helpers(images), find_copies(images)

    def is_sample(image: str) -> bool:
        stem, parent = without_suffix(image), without_suffix(without_suffix(image))
        has_text = stem in texts or image in texts
        return has_text or not (image in helpers or (parent in stems and parent in texts))

    return [image for image in images if image not in copies and is_sample(image)]
