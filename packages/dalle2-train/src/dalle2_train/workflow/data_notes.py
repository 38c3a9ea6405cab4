"""What training will lose of a data set: picture area to cropping, and words to the text encoder's limit."""

import statistics
from collections import Counter
from collections.abc import Sequence

from dalle2_data import Source
from dalle2_data.files.images import ImageSize
from dalle2_data.problems import EXAMPLES, shorten
from dalle2_data.stats import Stats, collect_stats

CONTEXT, VOCABULARY = 77, 49408  # CLIP's
LARGE_LOSS, NOTABLE_LOSS = 0.335, 0.1  # A 3:2 photograph loses just a third to a square.
MAX_TOKENIZED = 5000
SAMPLES = 256


def data_notes(
    source: Source, image_size: ImageSize | None, context: int | None = CONTEXT, vocabulary: int = VOCABULARY
) -> list[str]:
    """In brief and from a sample, what `dalle2-train check` would warn of."""
    stats = collect_stats(source, SAMPLES, image_size=image_size or 1)
    notes = []
    if image_size and stats.sizes and stats.frame.fit == "crop":
        losses = [stats.frame.mismatch(*size) for size in stats.sizes]
        if max(losses) > LARGE_LOSS or statistics.fmean(losses) > NOTABLE_LOSS:
            notes.append(fit_note(stats))
    if context and (note := context_note(stats, context, vocabulary)):
        notes.append(note)
    return notes


def fit_note(stats: Stats) -> str:
    frame = stats.frame
    sizes = dict(zip(stats.names, stats.sizes, strict=True))  # An image with several captions counts once.
    losses = {name: frame.mismatch(*size) for name, size in sizes.items()}
    shape = "a square" if frame.width == frame.height else f"{frame.width}x{frame.height}"
    mean = statistics.fmean(losses.values())
    if frame.fit == "pad":
        return f"Padding to {shape} keeps every picture whole. It fills {mean:.0%} of the area with white."
    if not mean:
        return f"Every picture has the shape of {shape}, so nothing is cropped."
    note = f"Cropping to {shape} loses {mean:.0%} of the pictures' area."
    worst = sorted(
        (name for name in losses if losses[name] > LARGE_LOSS), key=lambda name: (-losses[name], name)
    )
    if worst:
        note += f" Of {len(losses):,} read, {len(worst):,} ({len(worst) / len(losses):.0%}) lose over a third"
        note += f": {_examples(worst)}."
    if worst or mean > NOTABLE_LOSS:
        note += " --fit pad keeps them whole, and --image-size WxH chooses another shape."
    return note


def context_note(stats: Stats, context: int = CONTEXT, vocabulary: int = VOCABULARY) -> str | None:
    room, counts = context - 2, Counter(stats.captions)  # The start and end tokens take two places.
    # A word is at least one token, and a token at least one byte, so few captions need the tokenizer.
    long = {caption for caption in counts if len(caption.split(maxsplit=room)) > room}
    unsure = [each for each in counts if each not in long and len(each.encode(errors="replace")) > room]
    if unsure:
        from dalle2_clip_adapters.tokenizer import encode

        longest = sorted(unsure, key=len, reverse=True)[:MAX_TOKENIZED]
        long |= {caption for caption in longest if len(encode(caption, vocabulary, context)) > room}
    if not long:
        return None
    names = sorted(
        {name for name, caption in zip(stats.names, stats.captions, strict=False) if caption in long}
    )
    count = f"{'at least ' if unsure[MAX_TOKENIZED:] else ''}{sum(counts[each] for each in long):,}"
    return (
        f"Of {len(stats.captions):,} captions read, {count} go past the context of {context} tokens, and "
        f"their ends are not seen: {_examples(names)}. --first-line keeps only a caption's first line."
    )


def _examples(names: Sequence[str]) -> str:
    more = f" and {len(names) - EXAMPLES:,} more" if names[EXAMPLES:] else ""
    return ", ".join(shorten(name, 80) for name in names[:EXAMPLES]) + more
