"""`dalle2-train check`: what a data set holds, and what is wrong with it."""

import logging
import re
import statistics
import textwrap
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from diffusion_core.errors import InputError
from diffusion_core.files import atomic_path

if TYPE_CHECKING:
    from dalle2_data.survey import Survey

SHEET_MARK = {"Software": "dalle2-train check"}
COLUMNS, MARGIN, LINE_HEIGHT, CAPTION_LINES = 8, 8, 14, 3


def check(
    data: Annotated[str, typer.Argument(help="A folder, a caption table, shards or stored embeddings.")],
    out: Annotated[Path, typer.Option(help="Where to write the contact sheet.")] = Path("contact-sheet.png"),
    limit: Annotated[int, typer.Option(min=1, help="Read at most this many samples.")] = 100_000,
    captions: Annotated[str, typer.Option(help="auto, folders (their names) or none.")] = "auto",
) -> None:
    """Read a data set, name each problem in it, and write a contact sheet."""
    from rich.console import Console
    from rich.progress import Progress

    from dalle2_data import open_source
    from dalle2_data.problems import MAX_BAD_SHARE

    _check_destination(out)
    logger, console = logging.getLogger("dalle2_data"), Console(stderr=True)
    mode: Any = captions
    logger.disabled = True  # Every problem is printed below.
    try:
        source = open_source(data, captions=mode, max_bad_share=1)
        _say(f"Found {source.describe()}.")
        with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
            task = bar.add_task("Reading")
            survey = source.survey(
                limit, workers=4, progress=lambda done, total: bar.update(task, completed=done, total=total)
            )
    finally:
        logger.disabled = False

    _describe(survey, source.count)
    if not source.has_captions and source.has_images:
        _say("With no captions, a run trains an unconditional decoder.")
    _say(f"Problems: {len(source.problems) or 'none'}")
    for line in sorted(source.problems):
        _say(f"  {line}")
    if survey.thumbnails:
        _write_sheet(survey, out)
        _say(f"Contact sheet: {out}")
    if source.bad_share > MAX_BAD_SHARE or not survey.keys:
        raise InputError(
            f"{source.bad_share or 1:.0%} of the samples are unusable, and training stops past "
            f"{MAX_BAD_SHARE:.0%}. Mend or remove the files named above."
        )


def _say(line: str) -> None:
    """File names and captions may hold control characters, which a terminal would obey."""
    typer.echo("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line))


def _spread(values: Sequence[int]) -> str:
    low, high = min(values), max(values)
    return f"{low:,}" if low == high else f"{low:,} to {high:,} (median {statistics.median_low(values):,})"


def _describe(survey: "Survey", count: int) -> None:
    scope = "all of them" if survey.examined == count else f"{survey.examined:,} (--limit reads more)"
    _say(f"Read {scope}; {len(survey.keys):,} are usable.")
    if survey.sizes:
        heights, widths = zip(*survey.sizes, strict=True)
        _say(f"Pictures: width {_spread(widths)}, height {_spread(heights)}{', all grey' * survey.grey}.")
    if survey.captions:
        counts = Counter(survey.captions)
        lengths = _spread([len(caption.split()) for caption in survey.captions])
        _say(f"Captions: {len(counts):,} different, of {lengths} words. The commonest:")
        for caption, times in sorted(counts.items(), key=lambda item: (-item[1], item[0]))[:3]:
            _say(f"  {times:,} x {textwrap.shorten(caption, 100, placeholder='...')}")


def _check_destination(out: Path) -> None:
    from PIL import Image

    if out.suffix.lower() != ".png":
        raise InputError(f"The contact sheet is a PNG, so --out must end in .png, which {out} does not.")
    if not out.exists():
        return
    try:
        with Image.open(out, formats=["PNG"]) as old:
            is_a_sheet = SHEET_MARK.items() <= old.info.items()
    except OSError:
        is_a_sheet = False
    if not is_a_sheet:
        raise InputError(f"{out} exists and is not a contact sheet. Choose another name with --out.")


def _write_sheet(survey: "Survey", out: Path) -> None:
    from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

    side = max(max(image.size) for image in survey.thumbnails)
    width, height = side + MARGIN, side + MARGIN + CAPTION_LINES * LINE_HEIGHT + 4
    rows, columns = -(-len(survey.thumbnails) // COLUMNS), min(COLUMNS, len(survey.thumbnails))
    sheet = Image.new("RGB", (columns * width + MARGIN, rows * height + MARGIN), (232, 232, 232))
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(11)
    for i, (image, label) in enumerate(zip(survey.thumbnails, survey.captions or survey.keys, strict=False)):
        left, top = MARGIN + i % COLUMNS * width, MARGIN + i // COLUMNS * height
        sheet.paste(image, (left, top + side - image.height))
        # Pillow's own font has few letters beyond ASCII, so accents are dropped.
        printable = re.sub("[\u0300-\u036f\ud800-\udfff]", "", unicodedata.normalize("NFKD", label[:200]))
        for line, text in enumerate(textwrap.wrap(printable, 23, max_lines=CAPTION_LINES, placeholder="...")):
            pen.text((left, top + side + 2 + line * LINE_HEIGHT), text, fill="black", font=font)
    mark = PngImagePlugin.PngInfo()
    for key, value in SHEET_MARK.items():
        mark.add_text(key, value)
    try:
        with atomic_path(out) as draft:
            sheet.save(draft, pnginfo=mark)
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. Choose another place with --out.") from error
