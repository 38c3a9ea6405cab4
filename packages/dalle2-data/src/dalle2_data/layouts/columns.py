"""Which column holds the captions or the image, and the texts in a cell."""

import ast
import json
import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from enum import IntEnum
from functools import cache
from itertools import islice
from typing import Any, NamedTuple

from diffusion_core.errors import InputError

from ..files.images import is_image_name
from .helpers import is_helper_name
from .words import plain, words_in

# In order of preference. The rules of version 0.1 depend on these two, so they stay as they are.
FILE_COLUMNS = (
    *("file_name", "file_path", "image_path", "image_file", "image_file_name", "image_name", "img_path"),
    *("image", "img", "file", "path", "picture", "photo", "image_id", "name"),
)
CAPTION_COLUMNS = (
    *("caption", "captions", "text", "prompt", "description", "image_caption", "caption_text", "alt_text"),
    *("alt", "txt", "sentence", "comment", "title", "label"),
)
SURE_COLUMNS = CAPTION_COLUMNS[:-2]
CAPTION_WORDS = frozenset(
    {"caption", "captions", "prompt", "prompts", "description", "descriptions", "text", "texts", "sentences"}
    | {"conversations", "messages"}
)
OTHER_WORDS = frozenset(
    {"id", "ids", "key", "url", "path", "file", "filename", "hash", "split", "status", "error", "exif"}
    | {"date", "time", "created", "license", "licence", "author", "photographer", "user", "username"}
    | {"source", "format", "mode", "size", "camera", "model", "sampler", "version", "lang", "language"}
    | {"negative", "tokens", "question", "location"}
)
NUMBERED_COLUMNS = ("caption", "text", "prompt", "description", "sentence")
TAG_COLUMNS = ("tags", "keywords")
INNER_KEYS = (*SURE_COLUMNS, "raw", "value", "content")
IMAGE_WORDS = ("target", "edited", "output", "image", "img", "rgb")
MAX_COLUMNS, SAMPLED_CELLS = 200, 100

QUOTED = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
PRINTED_LIST = re.compile(rf"\[\s*(?:(?:{QUOTED})[\s,]*)+\]")
NO_WORDS = re.compile(r"[\W\d_]*|\S*[/\\]\S*|[\da-fA-F-]{16,}|[!-+\--~]{40,}|[\d:.TZ+-]+|(?i:true|false)")
UNSPACED = r"[\u0e00-\u0eff\u3040-\u9fff]{3}"
TWO_WORDS, PHRASE = re.compile(rf"\S\s+\S|{UNSPACED}"), re.compile(rf"\S\s+\S+\s+\S|{UNSPACED}")

Table = Mapping[str, Sequence[Any]]
"""The cells of each column."""


class Absent:
    """The cell of a record that lacks the column."""


class Unclear(InputError):
    """No column, or more than one, fits. An option can settle it."""


class Certainty(IntEnum):
    """Why a column is taken for the captions, with the best reason first."""

    NAME = 0
    PROSE = 1
    LABEL = 2
    WORD = 3
    """A word or two under any heading, which may as well be a place or a part as a class."""
    NUMBER = 4


class CaptionColumn(NamedTuple):
    name: str
    certainty: Certainty


class LazyTable(Table):
    """Fetches only the columns that are looked at."""

    def __init__(self, names: Iterable[str], fetch: Callable[[str], Sequence[Any]]) -> None:
        self._names, self._fetch = dict.fromkeys(names), cache(fetch)

    def __getitem__(self, name: str) -> Sequence[Any]:
        if name not in self._names:
            raise KeyError(name)
        return self._fetch(name)

    def __iter__(self) -> Any:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def table_of(records: Sequence[Mapping[str, Any]]) -> Table:
    names = (name for record in records for name in record)
    return LazyTable(names, lambda name: [record.get(name, Absent) for record in records])


def numbered_table(rows: Sequence[Sequence[Any]]) -> Table:
    """Columns with no header are named by their numbers, from 1."""
    places = {str(place + 1): place for place in range(max(map(len, rows), default=0))}
    return LazyTable(places, lambda name: [row[places[name]] if row[places[name] :] else "" for row in rows])


def with_numbered_captions_joined(table: Table) -> Table:
    """`caption_1`, `caption_2` and so on become one column of lists, under the first one's name."""
    names = known_columns(table, (f"{word}{n}" for word in NUMBERED_COLUMNS for n in ("", *range(20))))
    names = [name for name in names if words_in(name) == words_in(names[0])]
    if len(set(map(plain, names))) < 2:
        return table

    def fetch(name: str) -> Sequence[Any]:
        if name != names[0]:
            return table[name]
        return list(map(list, zip(*(table[each] for each in names), strict=True)))

    return LazyTable((name for name in table if name not in names[1:]), fetch)


def flatten(record: Mapping[Any, Any]) -> dict[str, Any]:
    """A nested field gets a name such as `meta.caption`."""
    flat = {}
    for name, value in record.items():
        inner = {f"{name}.{key}": each for key, each in value.items()} if isinstance(value, dict) else None
        flat.update(inner or {str(name): value})
    return flat


def text_of(cell: Any) -> str:
    if isinstance(cell, str):
        return cell
    if isinstance(cell, float):  # pandas makes an empty cell NaN, and the whole numbers around it floats.
        return "" if math.isnan(cell) else str(cell).removesuffix(".0")
    if isinstance(cell, bytes):
        return cell.decode()
    return "" if cell is None or cell is Absent else str(cell)


def texts_of(cell: Any, column: str = "", depth: int = 4) -> list[str]:
    """Each caption in a cell, which may be a list, a record or a conversation."""
    if isinstance(cell, str) and cell.startswith("[") and PRINTED_LIST.fullmatch(cell):
        with suppress(ValueError, SyntaxError):  # CSV has no lists, so pandas prints them.
            items = re.findall(QUOTED, cell)
            cell = [json.loads(item) if item[0] == '"' else ast.literal_eval(item) for item in items]
    if isinstance(cell, dict):
        is_question = cell.get("from", cell.get("role")) in ("human", "user", "system")
        cell = [] if is_question else [cell[key] for key in INNER_KEYS if key in cell][:1]
    if isinstance(cell, list):
        texts = [text for each in cell for text in texts_of(each, depth=depth - 1)] if depth else []
        return [", ".join(texts)] if texts and plain(column) in TAG_COLUMNS else texts
    return [text] if (text := text_of(cell)).strip() else []


def known_columns(names: Iterable[str], known: Iterable[str]) -> list[str]:
    """Those of `names` that are in `known`, in its order."""
    ranks = {plain(name): rank for rank, name in reversed(list(enumerate(known)))}
    return sorted((name for name in names if plain(name) in ranks), key=lambda name: ranks[plain(name)])


def listed(names: Iterable[str]) -> str:
    return ", ".join(f"{name!r:.40}" for name in islice(names, 8)) or "none"


def column_named(names: Collection[str], wanted: str, location: str) -> str:
    if not (found := [wanted] if wanted in names else known_columns(names, [wanted])):
        raise Unclear(f"{location} has no column {wanted!r}. Choose from its columns: {listed(names)}.")
    return found[0]


def choose_image_column(names: Sequence[str], location: str) -> str:
    """Among columns that all hold or name images. Of a pair, the result is what is to be drawn."""
    names = [name for name in names if not is_helper_name(name)] or names
    for fitting in names, *([name for name in names if word in words_in(name)] for word in IMAGE_WORDS):
        if len(fitting := known_columns(fitting, ["image"]) or fitting) == 1:
            return fitting[0]
    raise Unclear(f"{location} has pictures in the columns {listed(names)}. Choose one with --image-column.")


def find_caption_column(
    table: Table, wanted: str | None, location: str, classes: Collection[str] = ()
) -> CaptionColumn | None:
    """By its name, or else as the only column of words. `classes` are columns of class names."""
    if wanted is not None:
        return CaptionColumn(column_named(table, wanted, location), Certainty.NAME)

    @cache
    def sample(name: str) -> list[str]:
        with suppress(UnicodeDecodeError):
            return list(islice((text for cell in table[name] for text in texts_of(cell)), SAMPLED_CELLS))
        return []

    def mostly(name: str, test: Callable[[str], object]) -> bool:
        return 2 * sum(bool(test(text.strip())) for text in sample(name)) > len(sample(name))

    def only(names: Sequence[str], certainty: Certainty) -> CaptionColumn | None:
        if names[1:]:
            raise Unclear(
                f"{location} has text in the columns {listed(names)}. Choose one with --caption-column."
            )
        return CaptionColumn(names[0], certainty) if names else None

    if name := next(filter(sample, known_columns(table, SURE_COLUMNS)), None):
        return CaptionColumn(name, Certainty.NAME)
    names = [name for name in islice(table, MAX_COLUMNS) if OTHER_WORDS.isdisjoint(words_in(name))]
    texts = [
        n for n in names if mostly(n, lambda text: not (NO_WORDS.fullmatch(text) or is_image_name(text)))
    ]
    labels = [name for name in texts if name in classes or plain(name) in ("label", *TAG_COLUMNS)]
    prose = [name for name in texts if name not in labels and mostly(name, TWO_WORDS.search)]
    return (
        only([name for name in texts if CAPTION_WORDS.intersection(words_in(name))], Certainty.NAME)
        or only(known_columns(texts, ["title"]), Certainty.NAME)
        or only(prose if any(mostly(name, PHRASE.search) for name in prose) else [], Certainty.PROSE)
        or only(known_columns(labels, ["label"]) or labels, Certainty.LABEL)
        or only(prose or texts, Certainty.WORD)
        or only(list(filter(sample, known_columns(names, ["label"]))), Certainty.NUMBER)
    )


def find_caption_key(records: Sequence[Any], wanted: str | None, location: str) -> str | None:
    """For records that each describe one image. Tools leave many such, so a stray word is no caption."""
    table = table_of([flatten(record) for record in records if isinstance(record, dict)])
    found = find_caption_column(table, wanted, location)
    return found.name if found and found.certainty <= Certainty.LABEL else None


def texts_in_record(record: Any, key: str) -> list[str]:
    if not isinstance(record, dict):
        return []
    return texts_of(record[key] if key in record else flatten(record).get(key), key)
