"""The command that brings over weights trained with dalle2-pytorch."""

import shlex
import warnings
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from diffusion_core.files import read_json

from ..layout import CLIP, DECODER, MODEL_FILE, PRIOR, holds


def import_(
    file: Annotated[Path, Argument(help="A decoder or a prior saved by dalle2-pytorch 1.15.6 or 1.1.0.")],
    out: Annotated[Path, Option(help="A new folder, or the one that the other model was imported into.")],
    config: Annotated[Path | None, Option(help="Its JSON training config, if the file holds none.")] = None,
    ema: Annotated[bool, Option(help="Take the averaged weights, where the file has them.")] = True,
    clip: Annotated[
        str | None, Option(help="Its CLIP, by name or folder, in place of what the file holds or names.")
    ] = None,
) -> None:
    """Convert a checkpoint of dalle2-pytorch, without running anything in it."""
    from ..legacy.importing.folder import import_into

    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = lambda message, *_, **__: echo(f"Note: {message}")
        written = import_into(out, file, config, ema, clip)
    echo(f"Wrote {' and '.join(str(out / part) for part in written)}.")
    echo(_next_step(out))


def _next_step(out: Path) -> str:
    folder = shlex.quote(str(out))
    if holds(out, DECODER) and read_json(out / DECODER / MODEL_FILE)["config"]["unconditional"]:
        return f"Next: dalle2-train generate {folder} --num 4 --out pictures"
    if missing := [part for part in (PRIOR, DECODER) if not holds(out, part)]:
        clip = "" if holds(out, CLIP) else " [--clip NAME]"
        return f"To draw from text, add its {missing[0]}: dalle2-train import FILE --out {folder}{clip}"
    clip = "" if holds(out, CLIP) else " --clip NAME"
    return f'Next: dalle2-train generate {folder} "a prompt" --out pictures{clip}'
