"""The command that serves the studio."""

import re
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option, Typer
from typer.main import get_command

from diffusion_core.errors import InputError

from . import generating
from .flags import UsageError, with_flags
from .generating import ModelFlags, Run
from .messages import say

if TYPE_CHECKING:
    from ..pipeline.writer import Loaded
    from ..web.studio import Studio


@with_flags
def serve(
    flags: ModelFlags,
    model: Run,
    port: Annotated[int | None, Option(min=1, max=65535, help="Else the first free one from 7860.")] = None,
    host: Annotated[str, Option(help="Any address but this machine's own needs a password.")] = "127.0.0.1",
    password: Annotated[str | None, Option(envvar="DALLE2_PASSWORD", help="Visitors must give it.")] = None,
    out: Annotated[Path | None, Option(help="The folder for its images; else studio/MODEL.")] = None,
) -> None:
    """Draw and edit in the browser, and follow a run while it trains."""
    from ..web import server

    def open_studio() -> "Studio":
        from ..web.history import History
        from ..web.studio import Studio, flag_words

        folder = out or Path("studio", re.sub(r"[^\w-]+", "-", Path(model).resolve().name))
        given = flag_words({name: value or None for name, value in asdict(flags).items()})
        studio = Studio(model, given, lambda name: flags.load(name, "both"), _execute, History(folder))
        studio.open()
        say(f"Images are saved in {folder}.")
        return studio

    server.serve(open_studio, host, port, password, say)


def _execute(words: list[str], loaded: "Loaded") -> None:
    """The page runs the very command that it shows, so its images and its messages are the command's."""
    commands = Typer(add_completion=False)
    commands.command()(getattr(generating, words[0]))
    try:
        get_command(commands).main(words[1:], words[0], standalone_mode=False, obj=loaded)
    except UsageError as error:  # type: ignore[misc]
        raise InputError(error.format_message()) from None
