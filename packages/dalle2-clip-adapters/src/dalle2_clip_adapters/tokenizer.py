"""CLIP's byte-pair encoding, and operations on padded (batch, length) ids that never wait for a GPU.

It reads the merge list that ships with open_clip and gives the same ids, without importing that package,
which takes seconds. Merges are ordered by frequency, so the first few thousand are a smaller vocabulary.
"""

import gzip
import heapq
import html
import importlib.util
from collections.abc import Iterable, Mapping
from functools import cache, lru_cache
from itertools import islice, pairwise
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from diffusion_core.errors import InputError

FULL_VOCABULARY = 49408
SMALLEST_VOCABULARY = 2 * 256 + 2  # each byte inside a word and at its end; the start and end tokens
MERGES_FILE = "bpe_simple_vocab_16e6.txt.gz"
WORD_END = "</w>"
WORD = r"'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"
LONGEST_TOKEN = 32  # characters

# The merge list spells each byte as one printable character.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_SYMBOLS = {byte: chr(byte) for byte in _PRINTABLE} | {
    byte: chr(0x100 + index) for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


def special_tokens(vocabulary_size: int) -> tuple[int, int]:
    """The start and end tokens' ids."""
    size = min(vocabulary_size, FULL_VOCABULARY)
    return size - 2, size - 1


def encode(text: str, vocabulary_size: int, limit: int) -> tuple[int, ...]:
    """The ids of `text`, without start and end tokens. Far past `limit` tokens, the rest is not read."""
    if vocabulary_size < SMALLEST_VOCABULARY:
        raise InputError(
            f"text is a string, but this model's {vocabulary_size} tokens cannot spell one "
            f"({SMALLEST_VOCABULARY} can). Pass token ids, or raise num_text_tokens."
        )
    budget = (limit + 1) * (LONGEST_TOKEN + 1)
    if len(text) > budget:
        text = " ".join(text.split())[:budget]
    return _encode_text(text, min(vocabulary_size, FULL_VOCABULARY))


def split_words(text: str) -> list[str]:
    """The lower-case words, digits and runs of punctuation, each of which is encoded by itself."""
    import ftfy
    import regex

    return regex.findall(WORD, html.unescape(html.unescape(ftfy.fix_text(text))).lower())


@lru_cache(maxsize=2**16)
def _encode_text(text: str, size: int) -> tuple[int, ...]:
    return tuple(token for word in split_words(text) for token in _encode_word(word, size))


@lru_cache(maxsize=2**16)
def _encode_word(word: str, size: int) -> tuple[int, ...]:
    ids, ranks = _vocabulary(size)
    return tuple(ids[piece] for piece in merged([_SYMBOLS[byte] for byte in word.encode()], ranks))


def merged(symbols: Iterable[str], ranks: Mapping[tuple[str, ...], int]) -> list[str]:
    """A word's pieces. The most frequent pair merges first; a heap finds it, since a word may fill a page."""
    pieces = ["", *symbols, ""]  # An empty piece merges with none.
    pieces[-2] += WORD_END
    before, after = list(range(-1, len(pieces))), list(range(1, len(pieces) + 1))
    mergers = sorted((ranks[pair], at) for at, pair in enumerate(pairwise(pieces)) if pair in ranks)
    while mergers:
        rank, at = heapq.heappop(mergers)
        other = after[at]
        if ranks.get((pieces[at], pieces[other])) != rank:  # One of the two has merged since.
            continue
        pieces[at], pieces[other] = pieces[at] + pieces[other], ""
        after[at], before[after[other]] = after[other], at
        for left in before[at], at:
            if (pair := (pieces[left], pieces[after[left]])) in ranks:
                heapq.heappush(mergers, (ranks[pair], left))
    return [piece for piece in pieces if piece]


@cache
def _vocabulary(size: int) -> tuple[dict[str, int], dict[tuple[str, ...], int]]:
    """Each piece's id, and each merge's rank."""
    spec = importlib.util.find_spec("open_clip")
    if spec is None or spec.origin is None:
        raise InputError("The tokenizer's vocabulary comes with open_clip: pip install open-clip-torch")
    with gzip.open(Path(spec.origin).with_name(MERGES_FILE), "rt", encoding="utf-8") as lines:
        merges = [tuple(line.split()) for line in islice(lines, 1, 1 + size - SMALLEST_VOCABULARY)]
    symbols = list(_SYMBOLS.values())
    pieces = symbols + [symbol + WORD_END for symbol in symbols] + ["".join(merge) for merge in merges]
    ids = {piece: id_ for id_, piece in enumerate(pieces)}
    return ids, {merge: rank for rank, merge in enumerate(merges)}


def is_readable(ids: Tensor) -> bool:
    """Whether there are values, and looking at them neither waits for a GPU nor breaks a compiled graph."""
    return ids.is_cpu and ids.numel() > 0 and not torch.compiler.is_compiling()


def unpadded(ids: Tensor, pad: int = 0) -> Tensor:
    """True up to each row's last token. Only a trailing 0 is padding: elsewhere it is CLIP's "!"."""
    return (ids != pad).flip(1).cumsum(1).flip(1) > 0


def between(ids: Tensor, start: int, end: int) -> Tensor:
    """True on the text itself, whether or not it has its start and end tokens."""
    return unpadded(ids) & (ids != start) & ((ids == end).cumsum(1) == 0)


def frame(ids: Tensor, keep: Tensor, start: int, end: int, length: int) -> Tensor:
    """Rows of `length` ids: the start token, as many of those to `keep` as fit, the end token, zeros."""
    order = (~keep).to(torch.uint8).argsort(dim=1, stable=True)
    packed = (ids * keep).gather(1, order)[:, : length - 2]
    rows = F.pad(F.pad(packed, (1, 0), value=start), (0, length - 1 - packed.shape[1]))
    return rows.scatter(1, keep.sum(1, keepdim=True).clamp(max=length - 2) + 1, end)
