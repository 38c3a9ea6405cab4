"""`dalle2-train check`: what a data set holds, and what is wrong with it."""

import logging
import statistics
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from diffusion_core.errors import InputError

from .flags import Captions, set_flag
from .messages import say

if TYPE_CHECKING:
    from dalle2_data import Source
    from dalle2_data.stats import Stats

    from ..stages.spec import DataOpening

WORKERS = 4


def check(
    data: Annotated[str, Argument(help="A folder, a caption table, shards or stored embeddings.")],
    out: Annotated[Path, Option(help="Where to write the contact sheet.")] = Path("contact-sheet.png"),
    limit: Annotated[int, Option(min=1, help="Read at most this many samples.")] = 100_000,
    captions: Captions = None,
    sets: Annotated[list[str] | None, set_flag("data.image_embeddings=DIR")] = None,
) -> None:
    """Read a data set, name each problem in it, and write a contact sheet."""
    from dalle2_data.stats import collect_stats

    from ..pipeline.contact_sheet import check_replaceable, write_contact_sheet
    from ..workflow.data import open_data

    opening = data_options(captions, sets)
    check_replaceable(out)
    with unlogged_problems():
        source = open_data(data, opening.replace(max_bad_share=1))
        say(f"Found {source}.")
        with progress_bar("Read") as progress:
            stats = collect_stats(source, limit, workers=WORKERS, progress=progress)
    for line in _findings(source, stats):
        say(line)
    if stats.thumbnails:
        write_contact_sheet(out, stats.thumbnails, stats.captions or stats.keys)
        say(f"Contact sheet: {out}")
    if stats.bad_share > opening.max_bad_share or not stats.keys:
        raise InputError(
            f"{stats.bad_share or 1:.0%} of the samples are unusable, and training stops past "
            f"{opening.max_bad_share:.0%}. Mend or remove the files named above."
        )


def data_options(captions: str | None, sets: list[str] | None) -> "DataOpening":
    from ..stages.spec import DataOpening
    from ..workflow.config import with_assignments

    return with_assignments(DataOpening().replace(captions=captions or "auto"), "data", sets or ())


def problem_lines(source: "Source") -> list[str]:
    return [f"Problems: {len(source.problems) or 'none'}", *(f"  {line}" for line in sorted(source.problems))]


@contextmanager
def unlogged_problems() -> Iterator[None]:
    """Problems are not logged as they occur, because the command lists them at the end."""
    logger = logging.getLogger("dalle2_data")
    logger.disabled = True
    try:
        yield
    finally:
        logger.disabled = False


@contextmanager
def progress_bar(verb: str) -> Iterator[Callable[[int, int], object]]:
    from ..engine.bar import Bar

    with closing(Bar()) as bar:
        yield lambda done, total: bar.show(done / total, f"{verb} {done:,} of {total:,}")


def _findings(source: "Source", stats: "Stats") -> Iterator[str]:
    scope = "all of them" if stats.examined == source.count else f"{stats.examined:,} (--limit reads more)"
    yield f"Read {scope}; {len(stats.keys):,} are usable."
    if stats.sizes:
        heights, widths = zip(*stats.sizes, strict=True)
        grey = ", all grey" if stats.grey else ""
        yield f"Pictures: width {_spread(widths)}, height {_spread(heights)}{grey}."
    if stats.captions:
        counts = Counter(sorted(stats.captions))
        lengths = _spread([len(caption.split()) for caption in stats.captions])
        yield f"Captions: {len(counts):,} different, of {lengths} words. The commonest:"
        for caption, times in counts.most_common(3):
            yield f"  {times:,} x {textwrap.shorten(caption, 100, placeholder='...')}"
    if source.has_images and not (source.has_captions or source.has_image_embed):
        yield "With no captions, a run trains an unconditional decoder."
    yield from problem_lines(source)


def _spread(values: Sequence[int]) -> str:
    low, high = min(values), max(values)
    return f"{low:,}" if low == high else f"{low:,} to {high:,} (median {statistics.median_low(values):,})"
