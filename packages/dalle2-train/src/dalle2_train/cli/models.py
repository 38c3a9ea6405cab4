"""The commands that look into stored models and pack them for others."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo


def inspect(path: Annotated[Path, Argument(help="A run, a model's folder or a checkpoint file.")]) -> None:
    """Say what is stored, which versions wrote it and which CLIP it belongs to."""
    from ..inspection import describe

    for line in describe(path):
        echo(line if line.isprintable() else ascii(line))


def export(
    runs: Annotated[
        list[Path], Argument(help="Runs, finished or not. A part comes from the last that has it.")
    ],
    out: Annotated[Path, Option(help="A new or empty folder.")],
) -> None:
    """Write the averaged weights and a model card, without anything that only training needs."""
    from ..export.folder import export_runs

    for line in export_runs(runs, out):
        echo(line)
