"""`dalle2-train check`: what a data set holds, and what is wrong with it."""

import logging
import statistics
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from diffusion_core.errors import InputError

from .flags import Captions, set_flag
from .messages import say

if TYPE_CHECKING:
    from dalle2_data import Source
    from dalle2_data.stats import Survey

_WORKERS = 4


def check(
    data: Annotated[str, Argument(help="A folder, a caption table, shards or stored embeddings.")],
    out: Annotated[Path, Option(help="Where to write the contact sheet.")] = Path("contact-sheet.png"),
    limit: Annotated[int, Option(min=1, help="Read at most this many samples.")] = 100_000,
    captions: Captions = None,
    sets: Annotated[list[str] | None, set_flag("data.image_embeddings=DIR")] = None,
) -> None:
    """Read a data set, name each problem in it, and write a contact sheet."""
    from ..pipeline.contact_sheet import check_replaceable, write_contact_sheet
    from ..workflow.config import DataOpening
    from ..workflow.data import open_data
    from ..workflow.planning.parsing import with_assignments

    opening = DataOpening().replace(captions=captions or "auto")
    opening = with_assignments(opening, "data", sets or ())
    check_replaceable(out)
    with _unlogged_problems():
        source = open_data(data, opening.replace(max_bad_share=1))
        say(f"Found {source}.")
        survey = _survey(source, limit)
    for line in _findings(source, survey):
        say(line)
    if survey.thumbnails:
        write_contact_sheet(out, survey.thumbnails, survey.captions or survey.keys)
        say(f"Contact sheet: {out}")
    if survey.bad_share > opening.max_bad_share or not survey.keys:
        raise InputError(
            f"{survey.bad_share or 1:.0%} of the samples are unusable, and training stops past "
            f"{opening.max_bad_share:.0%}. Mend or remove the files named above."
        )


@contextmanager
def _unlogged_problems() -> Iterator[None]:
    """They are listed together at the end."""
    logger = logging.getLogger("dalle2_data")
    logger.disabled = True
    try:
        yield
    finally:
        logger.disabled = False


def _survey(source: "Source", limit: int) -> "Survey":
    from dalle2_data.stats import take_survey

    from ..engine.trackers.bar import Bar

    def show(done: int, total: int) -> None:
        bar.show(done / total, f"Read {done:,} of {total:,}")

    with closing(Bar()) as bar:
        return take_survey(source, limit, workers=_WORKERS, progress=show)


def _findings(source: "Source", survey: "Survey") -> Iterator[str]:
    scope = "all of them" if survey.examined == source.count else f"{survey.examined:,} (--limit reads more)"
    yield f"Read {scope}; {len(survey.keys):,} are usable."
    if survey.sizes:
        heights, widths = zip(*survey.sizes, strict=True)
        grey = ", all grey" if survey.grey else ""
        yield f"Pictures: width {_spread(widths)}, height {_spread(heights)}{grey}."
    if survey.captions:
        counts = Counter(sorted(survey.captions))
        lengths = _spread([len(caption.split()) for caption in survey.captions])
        yield f"Captions: {len(counts):,} different, of {lengths} words. The commonest:"
        for caption, times in counts.most_common(3):
            yield f"  {times:,} x {textwrap.shorten(caption, 100, placeholder='...')}"
    if source.has_images and not (source.has_captions or source.has_image_embed):
        yield "With no captions, a run trains an unconditional decoder."
    yield f"Problems: {len(source.problems) or 'none'}"
    for problem in sorted(source.problems):
        yield f"  {problem}"


def _spread(values: Sequence[int]) -> str:
    low, high = min(values), max(values)
    return f"{low:,}" if low == high else f"{low:,} to {high:,} (median {statistics.median_low(values):,})"
