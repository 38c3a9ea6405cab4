"""The `dalle2-train` and `dream` commands. Each imports torch only when it runs."""

import sys
import warnings

import typer

from diffusion_core.errors import InputError

from ..compatibility import check_siblings
from ..engine.errors import Interrupted
from . import check, drawing, evaluating, importing, models, training

_GROUPS = {
    "Train": (training.demo, training.run),
    "Train one stage": (training.clip, training.embed, training.prior, training.vqgan, training.decoder),
    "Draw": (
        drawing.generate,
        drawing.variations,
        drawing.interpolate,
        drawing.edit,
        drawing.inpaint,
        drawing.upscale,
    ),
    "Look": (check.check, evaluating.evaluate, evaluating.report, models.inspect),
    "Move models": (importing.import_, models.export),
}


def _app(**options: object) -> typer.Typer:
    return typer.Typer(add_completion=False, pretty_exceptions_enable=False, **options)  # type: ignore[arg-type]


app = _app(help="DALL-E 2 (unCLIP): from captioned pictures to a model that draws.", no_args_is_help=True)
for panel, commands in _GROUPS.items():
    for command in commands:
        app.command(command.__name__.rstrip("_"), rich_help_panel=panel)(command)

dream_app = _app()
dream_app.command()(drawing.dream)


def main(arguments: list[str] | None = None) -> None:
    _run(app, "dalle2-train", arguments)


def dream(arguments: list[str] | None = None) -> None:
    _run(dream_app, "dream", arguments)


def _run(commands: typer.Typer, name: str, arguments: list[str] | None) -> None:
    try:
        check_siblings()
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"Warning: {message}", file=sys.stderr)
            commands(arguments, prog_name=name)
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except OSError as error:
        remedy = "Check the path, its permissions and the free space; what was saved is intact."
        print(f"Error: {error}. {remedy}", file=sys.stderr)
        sys.exit(2)
    except Interrupted as stop:
        print(stop, file=sys.stderr)
        sys.exit(stop.exit_status)
