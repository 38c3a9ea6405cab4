"""Prompts as users type them, on a command line or in a file. Nothing here needs torch."""

import warnings
from pathlib import Path

from dalle2_data.files.text import decode_text, tidy_caption
from diffusion_core.errors import InputError

MOST_FILE_BYTES = 2**24
# Alone these describe no image, whereas `generate RUN cat dog` may well mean two.
_JOINING_WORDS = frozenset({"a", "an", "the", "of", "in", "on", "at", "by", "and", "with"})


def check_prompts(*prompts: str) -> None:
    if not all(prompt.strip() for prompt in prompts):
        raise InputError("A prompt is empty. Describe the image, in quotes.")
    if len(prompts) > 1 and not _JOINING_WORDS.isdisjoint(map(str.lower, prompts)):
        warnings.warn(
            f"These are {len(prompts)} separate prompts. Put quotes around the words of one prompt.",
            stacklevel=1,
        )


def read_prompts(path: Path) -> list[str]:
    """One for each line that is not blank. The file may be a pipe."""
    with path.open("rb") as file:
        content = file.read(MOST_FILE_BYTES + 1)
    if len(content) > MOST_FILE_BYTES:
        raise InputError(f"{path} is larger than {MOST_FILE_BYTES >> 20} MiB. Split it into several files.")
    try:
        lines = decode_text(content).splitlines()
    except ValueError as error:
        raise InputError(f"Cannot read the prompts in {path}: {error}.") from None
    if prompts := list(filter(None, map(tidy_caption, lines))):
        return prompts
    raise InputError(f"{path} holds no prompt. Write one on each line.")
