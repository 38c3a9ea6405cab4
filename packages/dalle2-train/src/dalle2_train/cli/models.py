"""The commands that inspect, import and export stored models."""

import warnings
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .messages import say


def inspect(path: Annotated[Path, Argument(help="A run, a model's folder or a checkpoint file.")]) -> None:
    """Say what is stored, which versions wrote it and which CLIP it belongs to."""
    from ..workflow.inspection import describe

    for line in describe(path):
        say(line)


def import_(
    file: Annotated[Path, Argument(help="A decoder or a prior saved by dalle2-pytorch 1.15.6 or 1.1.0.")],
    out: Annotated[Path, Option(help="A new folder, or the one that the other model was imported into.")],
    config: Annotated[Path | None, Option(help="Its JSON training config, if the file holds none.")] = None,
    no_ema: Annotated[bool, Option("--no-ema", help="Take the online weights, not the EMA's.")] = False,
    clip: Annotated[
        str | None, Option(help="Its CLIP, by name or folder, in place of what the file holds or names.")
    ] = None,
) -> None:
    """Convert a checkpoint of dalle2-pytorch, without running anything in it."""
    from ..legacy.importing.folder import import_into
    from .next_step import after_import

    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = lambda message, *_, **__: say(f"Note: {message}")
        written = import_into(out, file, config, use_ema=not no_ema, clip_name=clip)
    say(f"Wrote {' and '.join(str(out / part) for part in written)}.")
    say(after_import(out))


def export(
    runs: Annotated[
        list[Path], Argument(help="Runs, finished or not. A part comes from the last that has it.")
    ],
    out: Annotated[Path, Option(help="A new or empty folder.")],
) -> None:
    """Write the EMA weights and a model card, without anything that only training needs."""
    from ..layout import PARTS, holds
    from ..pipeline.export import folder

    for stage, source in folder.export(runs, out).items():
        say(f"{stage}: {source}")
    say(f"Wrote {', '.join(part for part in PARTS if holds(out, part))} and a model card to {out}.")
