"""`dalle2-train check`, which says what a data set holds and what is wrong with it, and `pack`."""

import logging
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from diffusion_core.errors import InputError
from diffusion_core.files import atomic_path

from ..sizes import read_size, sides
from .flags import CaptionColumn, Captions, FirstLine, Fit, ImageColumn, Split, set_flag
from .messages import _harmless, say

if TYPE_CHECKING:
    from dalle2_data.source import Progress, Source
    from dalle2_data.stats import Stats

    from ..stages.data import DataOpening

WORKERS = 4
SHEET_COLUMNS, CAPTION_LINES = 8, 3
SHEET_MARK = "dalle2-train check"  # A contact sheet replaces no other image.
LIST_MARK = "# The problems that dalle2-train check found\n"
KINDS_SHOWN, CAPTION_LENGTH = 12, 100


def check(
    data: Annotated[str, Argument(help="A folder, a caption table, shards or stored embeddings.")],
    out: Annotated[Path, Option(help="Where to write the contact sheet.")] = Path("contact-sheet.png"),
    limit: Annotated[int, Option(min=1, help="Read at most this many samples.")] = 100_000,
    captions: Captions = None,
    image_column: ImageColumn = None,
    caption_column: CaptionColumn = None,
    split: Split = None,
    first_line: FirstLine = False,
    fit: Fit = None,
    image_size: Annotated[
        str | None, Option(metavar="N|WxH", help="The size that you will train at. Else a square.")
    ] = None,
    sets: Annotated[list[str] | None, set_flag("data.image_embeddings=DIR")] = None,
) -> None:
    """Read a data set, count its problems, and write a contact sheet of what training will see."""
    from dalle2_data.stats import THUMBNAIL_SIDE, collect_stats

    columns = {"image_column": image_column, "caption_column": caption_column}
    opening = _data_options(sets, captions=captions, split=split, first_line=first_line, fit=fit, **columns)
    size = sides(THUMBNAIL_SIDE if image_size is None else read_size(image_size))
    problem_list = out.parent / f"{out.stem}-problems.log"
    if out.suffix.lower() != ".png":
        raise InputError(f"The contact sheet is a PNG, so --out must end in .png, which {out} does not.")
    if out.exists() and not _is_contact_sheet(out):
        raise InputError(f"{out} exists and is not a contact sheet. Choose another name with --out.")
    if problem_list.exists() and not _is_problem_list(problem_list):
        raise InputError(f"{problem_list} exists and is not a list of problems. Choose another --out.")
    with _reading(data, opening.replace(max_bad_share=1), "Read") as (source, progress):
        stats = collect_stats(source, limit, image_size=size, workers=WORKERS, progress=progress)
    _describe(source, stats)
    _count_problems(source)
    _write_problem_list(problem_list, source.problems)
    if stats.thumbnails:
        _write_contact_sheet(out, stats)
        say(f"Contact sheet: {out}")
    if stats.denied:
        raise InputError(f"Training stops at a file that may not be read, as {stats.denied[0]}. Allow that.")
    if stats.bad_share > opening.max_bad_share or not stats.keys:
        raise InputError(
            f"{stats.bad_share or 1:.0%} of the samples are unusable, and training stops past "
            f"{opening.max_bad_share:.0%}. Mend or remove the files named in {problem_list}."
        )


def pack(
    data: Annotated[str, Argument(help="A folder of pictures, a caption table or shards.")],
    out: Annotated[Path, Option(help="A new or empty folder for the shards.")],
    shard_size: Annotated[int, Option(help="The number of samples in each shard, up to 10,000.")] = 1000,
    captions: Captions = None,
    image_column: ImageColumn = None,
    caption_column: CaptionColumn = None,
    split: Split = None,
    first_line: FirstLine = False,
    sets: Annotated[list[str] | None, set_flag("data.max_bad_share=0.5")] = None,
) -> None:
    """Write a data set as WebDataset shards, in img2dataset's layout."""
    from dalle2_data import write_shards

    columns = {"image_column": image_column, "caption_column": caption_column}
    opening = _data_options(sets, captions=captions, split=split, first_line=first_line, **columns)
    with _reading(data, opening, "Packed") as (source, progress):
        written = write_shards(source, out, shard_size=shard_size, workers=WORKERS, progress=progress)
    _count_problems(source)
    say(f"Wrote {written:,} samples to {out}. Give that folder to `dalle2-train run` as its DATA.")


def _data_options(sets: list[str] | None, **flags: Any) -> "DataOpening":
    from ..stages.data import DataOpening, data_options
    from ..workflow.config import with_assignments

    return with_assignments(DataOpening().replace(**data_options(**flags)), "data", sets or ())


@contextmanager
def _reading(data: str, opening: "DataOpening", verb: str) -> Iterator[tuple["Source", "Progress"]]:
    """The open data and a progress bar. Problems are not logged meanwhile: they are listed at the end."""
    from ..engine.bar import Bar
    from ..stages.data import open_data

    logger = logging.getLogger("dalle2_data")
    logger.disabled = True
    try:
        source = open_data(data, opening)
        say(f"Found {source}.")
        with closing(Bar()) as bar:
            yield source, lambda done, total: bar.show(done / total, f"{verb} {done:,} of {total:,}")
    finally:
        logger.disabled = False


def _count_problems(source: "Source") -> None:
    from dalle2_data.stats import problems_of

    problems = problems_of(source)
    count = sum(group.count for group in problems.groups)
    say(f"Problems: {count:,}" if count else "Problems: none")
    for line in problems.summary(KINDS_SHOWN):
        say(f"  {line}")


def _write_problem_list(path: Path, problems: list[str]) -> None:
    if not problems:
        path.unlink(missing_ok=True)  # An earlier list no longer holds.
        return
    with atomic_path(path) as draft:
        draft.write_text(LIST_MARK + "".join(f"{_harmless(line)}\n" for line in sorted(problems)), "utf-8")
    say(f"List of problems: {path}")


def _is_problem_list(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open(encoding="utf-8", errors="replace") as file:
        return file.read(len(LIST_MARK)) == LIST_MARK


def _describe(source: "Source", stats: "Stats") -> None:
    from ..workflow.data_notes import context_note, fit_note

    scope = "all of them" if stats.examined == source.count else f"{stats.examined:,} (--limit reads more)"
    say(f"Read {scope}; {len(stats.keys):,} are usable.")
    if stats.sizes:
        heights, widths = zip(*stats.sizes, strict=True)
        grey = ", all grey" if stats.grey else ""
        say(f"Pictures: width {_spread(widths)}, height {_spread(heights)}{grey}.")
        say(fit_note(stats))
    if stats.captions:
        counts = Counter(sorted(stats.captions))
        lengths = _spread([len(caption.split()) for caption in stats.captions])
        say(f"Captions: {len(counts):,} different, of {lengths} words. The commonest:")
        for caption, times in counts.most_common(3):
            say(f"  {times:,} x {_beginning(caption)}")
        if note := context_note(stats):
            say(f"Warning: {note}")
    if source.has_images and not (source.has_captions or source.has_image_embed):
        say("With no captions, a run trains an unconditional decoder.")


def _beginning(caption: str) -> str:
    return caption if len(caption) <= CAPTION_LENGTH else f"{caption[: CAPTION_LENGTH - 3]}..."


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

    if path.is_file():
        with suppress(OSError), Image.open(path, formats=["PNG"]) as image:
            return image.info.get("Software") == SHEET_MARK
    return False
