"""`dalle2-train check`, which says what a data set holds and what is wrong with it, and `pack`."""

import logging
import statistics
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from diffusion_core.errors import InputError
from diffusion_core.files import atomic_path

from .flags import Captions, set_flag
from .messages import say

if TYPE_CHECKING:
    from dalle2_data.source import Progress, Source
    from dalle2_data.stats import Stats

    from ..stages.spec import DataOpening

WORKERS = 4
SHEET_COLUMNS, CAPTION_LINES = 8, 3
SHEET_MARK = "dalle2-train check"  # A contact sheet replaces no other image.


def check(
    data: Annotated[str, Argument(help="A folder, a caption table, shards or stored embeddings.")],
    out: Annotated[Path, Option(help="Where to write the contact sheet.")] = Path("contact-sheet.png"),
    limit: Annotated[int, Option(min=1, help="Read at most this many samples.")] = 100_000,
    captions: Captions = None,
    sets: Annotated[list[str] | None, set_flag("data.image_embeddings=DIR")] = None,
) -> None:
    """Read a data set, name each problem in it, and write a contact sheet."""
    from dalle2_data.stats import collect_stats

    opening = _data_options(captions, sets)
    if out.suffix.lower() != ".png":
        raise InputError(f"The contact sheet is a PNG, so --out must end in .png, which {out} does not.")
    if out.exists() and not _is_contact_sheet(out):
        raise InputError(f"{out} exists and is not a contact sheet. Choose another name with --out.")
    with _reading(data, opening.replace(max_bad_share=1), "Read") as (source, progress):
        stats = collect_stats(source, limit, workers=WORKERS, progress=progress)
    _describe(source, stats)
    _list_problems(source)
    if stats.thumbnails:
        _write_contact_sheet(out, stats)
        say(f"Contact sheet: {out}")
    if stats.bad_share > opening.max_bad_share or not stats.keys:
        raise InputError(
            f"{stats.bad_share or 1:.0%} of the samples are unusable, and training stops past "
            f"{opening.max_bad_share:.0%}. Mend or remove the files named above."
        )


def pack(
    data: Annotated[str, Argument(help="A folder of pictures, a caption table or shards.")],
    out: Annotated[Path, Option(help="A new or empty folder for the shards.")],
    shard_size: Annotated[int, Option(help="The number of samples in each shard, up to 10,000.")] = 1000,
    captions: Captions = None,
    sets: Annotated[list[str] | None, set_flag("data.max_bad_share=0.5")] = None,
) -> None:
    """Write a data set as WebDataset shards, in img2dataset's layout."""
    from dalle2_data import write_shards

    with _reading(data, _data_options(captions, sets), "Packed") as (source, progress):
        written = write_shards(source, out, shard_size=shard_size, workers=WORKERS, progress=progress)
    _list_problems(source)
    say(f"Wrote {written:,} samples to {out}. Give that folder to `dalle2-train run` as its DATA.")


def _data_options(captions: str | None, sets: list[str] | None) -> "DataOpening":
    from ..stages.spec import DataOpening
    from ..workflow.config import with_assignments

    return with_assignments(DataOpening().replace(captions=captions or "auto"), "data", sets or ())


@contextmanager
def _reading(data: str, opening: "DataOpening", verb: str) -> Iterator[tuple["Source", "Progress"]]:
    """The open data and a progress bar. Problems are not logged meanwhile: they are listed at the end."""
    from ..engine.bar import Bar
    from ..stages.spec import open_data

    logger = logging.getLogger("dalle2_data")
    logger.disabled = True
    try:
        source = open_data(data, opening)
        say(f"Found {source}.")
        with closing(Bar()) as bar:
            yield source, lambda done, total: bar.show(done / total, f"{verb} {done:,} of {total:,}")
    finally:
        logger.disabled = False


def _list_problems(source: "Source") -> None:
    say(f"Problems: {len(source.problems) or 'none'}")
    for line in sorted(source.problems):
        say(f"  {line}")


def _describe(source: "Source", stats: "Stats") -> None:
    scope = "all of them" if stats.examined == source.count else f"{stats.examined:,} (--limit reads more)"
    say(f"Read {scope}; {len(stats.keys):,} are usable.")
    if stats.sizes:
        heights, widths = zip(*stats.sizes, strict=True)
        grey = ", all grey" if stats.grey else ""
        say(f"Pictures: width {_spread(widths)}, height {_spread(heights)}{grey}.")
    if stats.captions:
        counts = Counter(sorted(stats.captions))
        lengths = _spread([len(caption.split()) for caption in stats.captions])
        say(f"Captions: {len(counts):,} different, of {lengths} words. The commonest:")
        for caption, times in counts.most_common(3):
            say(f"  {times:,} x {textwrap.shorten(caption, 100, placeholder='...')}")
    if source.has_images and not (source.has_captions or source.has_image_embed):
        say("With no captions, a run trains an unconditional decoder.")


def _spread(values: Sequence[int]) -> str:
    low, high = min(values), max(values)
    return f"{low:,}" if low == high else f"{low:,} to {high:,} (median {statistics.median_low(values):,})"


def _write_contact_sheet(path: Path, stats: "Stats") -> None:
    from PIL.PngImagePlugin import PngInfo

    from ..pipeline.images import captioned_grid

    labels, fields = (stats.captions or stats.keys)[: len(stats.thumbnails)], PngInfo()
    fields.add_text("Software", SHEET_MARK)
    with atomic_path(path) as draft:
        captioned_grid(stats.thumbnails, labels, SHEET_COLUMNS, CAPTION_LINES).save(draft, pnginfo=fields)


def _is_contact_sheet(path: Path) -> bool:
    from PIL import Image

    with suppress(OSError), Image.open(path, formats=["PNG"]) as image:
        return image.info.get("Software") == SHEET_MARK
    return False
