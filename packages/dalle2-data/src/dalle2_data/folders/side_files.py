"""Captions in files that each belong to one image: beside it, or in a folder that mirrors the images'."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from ..files.images import is_image_name
from ..files.names import without_suffix
from ..files.storage import read_file
from ..files.text import MAX_CAPTION_BYTES, decode_text
from ..layouts.columns import NO_WORDS, SAMPLED_CELLS, Unclear, find_caption_key, texts_in_record, texts_of
from ..problems import BadSample
from ..reading import Reading, lines_of
from ..threads import in_parallel
from .documents import parse_json
from .matching import fold, unique
from .store import Found
from .tables import EXTENSIONS, JSON_EXTENSIONS

TEXT_EXTENSIONS = ("txt", "caption", "captions", "text", "cap", "prompt", "tags", "token")
TABLE_EXTENSIONS = frozenset({*TEXT_EXTENSIONS, *EXTENSIONS, *JSON_EXTENSIONS})
RECORD_EXTENSIONS = ("json", "yaml", "yml")
FILES_PER_TASK = 4096
ENDING = re.compile(r"(?i)(\.[^./]*|[-_ ](caption|prompt|text|tag|description)s?[-_]?\d*)$")
NUMBER = re.compile(r"[-_#]\d\d?$")
IMAGE_ENDING = re.compile(r"\.(image|img|rgb|input|target)$")
COORDINATES = re.compile(r"^[ \t]*(\S+[ ,]+)?(-?\d[\d.e+-]*[ ,\t]+){3}-?\d[\d.e+-]*([ ,\t]|$)", re.MULTILINE)
FIELD = re.compile(r"[\w .@-]{1,20}[:=]")

Owners = dict[str, list[str]]
"""For each file, the images that it could belong to."""


def match_beside(images: Sequence[str], files: Collection[str]) -> list[str | None]:
    """For each image, `dog.txt` or `dog.jpg.txt`."""
    exact = {without_suffix(name): name for name in files}
    loose = unique((fold(stem), name) for stem, name in exact.items())
    stems = set(map(without_suffix, images))

    def file_of(image: str) -> str | None:
        stem = without_suffix(image)
        found = exact.get(image) or exact.get(stem) or loose.get(fold(image)) or loose.get(fold(stem))
        belongs_to_another = found and without_suffix(found) != stem and without_suffix(found) in stems
        return None if belongs_to_another else found

    return list(map(file_of, images))


def owners_beside(images: Sequence[str], files: Collection[str]) -> Owners:
    """Each kind of file is matched by itself, so that `dog.txt` and `dog.caption` both count."""
    kinds, owners = defaultdict(list), defaultdict(list)
    for name in files:
        kinds[name.rpartition(".")[2].lower()].append(name)
    for names in kinds.values():
        for image, file in zip(images, match_beside(images, names), strict=True):
            if file:
                owners[file].append(image)
    return dict(owners)


def owners_elsewhere(images: Collection[str], files: Collection[str], beside: Collection[str]) -> Owners:
    """For `dog.en.txt`, and for `captions/a/dog.txt` with `images/a/dog.jpg`."""
    if not files:
        return {}
    stems = {image: fold(without_suffix(image)) for image in images}
    same_folder = unique((IMAGE_ENDING.sub("", stem), image) for image, stem in stems.items())
    same_folder |= unique((stem, image) for image, stem in stems.items())
    mirrored = unique((key, image) for image, stem in stems.items() for key in _one_folder_less(stem))
    # A file among the captions of its own folder has lost its image, and must not take a namesake.
    settled = {name.rpartition("/")[0] for name in beside}
    # dog_1.txt is a caption of dog.jpg, unless images are named in that way too.
    is_numbered = any(NUMBER.search(stem) and NUMBER.sub("", stem) in same_folder for stem in stems.values())
    owners, strays = {}, {}
    for name in files:
        stem = fold(without_suffix(name))
        stem = without_suffix(stem) if is_image_name(stem) else stem
        shorter = [ENDING.sub("", stem), *([] if is_numbered else [NUMBER.sub("", stem)])]
        keys = chain.from_iterable(map(_one_folder_less, dict.fromkeys([stem, *shorter])))
        if image := next(filter(None, map(same_folder.get, shorter)), None):
            owners[name] = [image]
        elif name.rpartition("/")[0] not in settled:
            if image := next(filter(None, map(mirrored.get, keys)), None):
                owners[name] = [image]
            strays[name] = stem.rpartition("/")[2]
    if not owners:  # The folders are not alike, so only a name that is unique on both sides will do.
        by_stem = unique((stem.rpartition("/")[2], image) for image, stem in stems.items())
        counts = Counter(strays.values())
        owners = {
            name: [by_stem[stem]] for name, stem in strays.items() if counts[stem] == 1 and stem in by_stem
        }
    return owners


def _one_folder_less(path: str) -> Iterator[str]:
    yield path
    parts = path.split("/")
    for place in range(len(parts) - 1):
        yield "/".join(parts[:place] + parts[place + 1 :])


def read_texts(root: Path, names: Sequence[str]) -> dict[str, str | Exception]:
    """Read in threads, because a cold disk serves many requests almost as fast as one."""

    def read(name: str) -> str | Exception:
        try:
            return decode_text(read_file(f"{root}/{name}", MAX_CAPTION_BYTES))
        except (BadSample, ValueError) as error:
            return error

    chunks = [names[start : start + FILES_PER_TASK] for start in range(0, len(names), FILES_PER_TASK)]
    results = in_parallel(lambda chunk: list(map(read, chunk)), chunks, 8)
    return dict(zip(names, chain.from_iterable(results), strict=True))


def from_texts(root: Path, owners: Owners, reading: Reading, are_beside: bool) -> Found:
    texts = _without_data(read_texts(root, list(owners)), are_beside)
    owners = {name: owners[name] for name in texts}
    readable = {name: text for name, text in texts.items() if isinstance(text, str) and text.strip()}
    is_lists = reading.caption_lines == "auto" and _are_lists(readable.values(), are_beside)
    split = lines_of if is_lists else reading.captions_in
    captions = {name: split(text) if isinstance(text, str) else text for name, text in texts.items()}
    return _found(owners, captions, "the text files beside them" if are_beside else _folders_of(owners))


def _without_data(texts: dict[str, str | Exception], are_beside: bool) -> dict[str, str | Exception]:
    """Without the folders whose files hold an object detector's boxes, class numbers or addresses."""

    def is_data(text: str) -> bool:
        return bool(COORDINATES.search(text) or (not are_beside and NO_WORDS.fullmatch(text.strip())))

    folders = {name: name.rpartition("/")[0] for name in texts}
    votes: dict[str, list[bool]] = defaultdict(list)
    for name, text in texts.items():
        if len(votes[folders[name]]) < SAMPLED_CELLS and isinstance(text, str) and text.strip():
            votes[folders[name]].append(is_data(text[:1000]))
    data = {folder for folder, each in votes.items() if 2 * sum(each) > len(each)}
    if data:  # A detector's files are empty for an image with no objects.
        data |= {folder for folder, each in votes.items() if not each}
    return {name: text for name, text in texts.items() if folders[name] not in data}


def _are_lists(texts: Collection[str], are_beside: bool) -> bool:
    """Whether each line is a caption. Then nearly all files have equally many, each a phrase of its own.

    Trainers take the file beside an image as one caption, so there it takes more to show otherwise.
    """
    least_lines, least_words = (3, 4) if are_beside else (2, 2)

    def phrases(text: str) -> int:
        lines = lines_of(text) if "\n" in text.strip() else []
        return len(lines) * all(len(line.split()) >= least_words and not FIELD.match(line) for line in lines)

    lines, files = max(Counter(map(phrases, texts)).items(), key=lambda item: item[1], default=(0, 0))
    return lines >= least_lines and files >= max(2, 0.9 * len(texts))


def from_records(root: Path, owners: Owners, reading: Reading) -> Found:
    """From JSON or YAML files, if most of them have a caption. A photo album's have one now and then."""
    records = {name: _parse(name, text) for name, text in read_texts(root, list(owners)).items()}
    sample = list(records.values())[:: len(records) // SAMPLED_CELLS + 1]
    try:
        key = find_caption_key(sample, reading.caption_column, f"{root}/{next(iter(owners), '')}")
    except Unclear as error:
        return Found(refusals=dict.fromkeys(list(owners)[:1], error))

    def captions_in(record: Any) -> list[str]:
        is_text = isinstance(record, str | list) and not reading.caption_column
        texts = texts_of(record) if is_text else texts_in_record(record, key) if key else []
        return [each for text in texts if not COORDINATES.match(text) for each in reading.captions_in(text)]

    captions = {
        name: each if isinstance(each, Exception) else captions_in(each) for name, each in records.items()
    }
    have = sum(isinstance(each, list) and any(map(_has_letters, each)) for each in captions.values())
    if 2 * have < len(captions) and not reading.caption_column:
        return Found()
    return _found(owners, captions, f"the {f'{key!r} in the ' if key else ''}files named after them")


def _has_letters(text: str) -> bool:
    return any(map(str.isalpha, text))


def _parse(name: str, text: str | Exception) -> Any:
    if isinstance(text, Exception):
        return text
    if name.lower().endswith(".json"):
        try:
            return parse_json(text)
        except (ValueError, RecursionError) as error:
            return error
    import yaml

    try:
        # Aliases could make a small file stand for a huge one.
        if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(text, yaml.SafeLoader)):
            return ValueError("it has YAML aliases")
        return yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        return ValueError(" ".join(str(error).split()))


def _folders_of(names: Collection[str]) -> str:
    folders = sorted({name.partition("/")[0] + "/" for name in names if "/" in name})
    return f"the text files in {', '.join(folders[:3])}" if 0 < len(folders) <= 3 else "text files"


def _found(owners: Owners, captions: dict[str, list[str] | Exception], origin: str) -> Found:
    found = Found(files=set(owners), from_side_files=True)
    for name, images in owners.items():
        for image in images:
            if images[1:]:
                found.faults[image] = (
                    f"shares its caption file with another picture (name its own {image}.txt)"
                )
            elif isinstance(each := captions[name], Exception) or not each:
                found.faults[image] = f"its caption file is unusable ({name}: {each or 'it has no caption'})"
            else:
                found.captions.setdefault(image, []).extend(each)
    found.origins = {origin: None} if found.captions else {}
    return found
