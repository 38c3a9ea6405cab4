"""The words in a name, and the names of folders that say nothing about their images."""

import re
from functools import lru_cache

# Numbers, dates, camera folders and splits. The rules of version 0.1 depend on it, so it stays as it is.
PLAIN_FOLDER = re.compile(
    r"[\d\W_]*|\d{3}[A-Z_][A-Z_\d]{4}|(?i:(dcim|camera|images?|imgs?|photos?|pictures?|data|train|training"
    r"|test|testing|val|valid|validation|part|batch|shard|folder|new folder)[\d\W_]*)"
)
PLAIN_WORDS = frozenset(
    {"image", "images", "img", "imgs", "photo", "photos", "picture", "pictures", "pics", "jpg", "jpeg", "png"}
    | {"rgb", "data", "dataset", "set", "split", "part", "of", "target", "targets", "output", "outputs"}
)
BOOKKEEPING_WORDS = frozenset(
    {"log", "logs", "errors", "failed", "urls", "links", "sources", "credits", "attribution", "attributions"}
    | {"license", "licenses", "licence", "licences", "copyright", "checksums", "hashes"}
)


def is_bookkeeping(name: str) -> bool:
    """Whether a file or folder is named for text that is about images and does not describe them."""
    return not BOOKKEEPING_WORDS.isdisjoint(words_in(name))


@lru_cache(1 << 12)
def words_in(name: str) -> tuple[str, ...]:
    """In lower case and without digits: `JPEGImages_val2017` has jpeg, images and val."""
    return tuple(word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_]+", name))


@lru_cache(1 << 12)
def plain(name: str) -> str:
    """Letter case, spaces and punctuation do not matter in the name of a column."""
    return re.sub(r"[\W_]", "", name).casefold()
