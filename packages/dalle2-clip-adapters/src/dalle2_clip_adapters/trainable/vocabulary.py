"""Which words a CLIP has seen in training."""

from collections.abc import Sequence

from ..base import as_strings
from ..tokenizer import encode, split_words
from .model import CLIP


def unknown_words(clip: CLIP, text: str | Sequence[str]) -> list[str]:
    """The words with a token that never occurred in training. An untrained CLIP reports none."""
    seen, limit = clip.text_encoder.seen.tolist(), clip.max_text_len
    if not any(seen):
        return []
    words = dict.fromkeys(word for each in as_strings(text) for word in split_words(each)[:limit])
    return [
        word for word in words if word.isalnum() and not all(seen[i] for i in encode(word, len(seen), limit))
    ]
