"""The `dalle2-train` and `dream` commands. Each imports torch only when it runs."""

import sys
import warnings
from typing import NoReturn

import typer

from diffusion_core.errors import InputError

from ..compatibility import check_siblings
from ..engine.errors import Interrupted
from . import check, generating, models, serving, training
from .flags import UsageError
from .messages import complain, launcher_folder

_GROUPS = {
    "Train": (training.demo, training.run, training.distill),
    "Train one stage": (training.clip, training.embed, training.prior, training.vqgan, training.decoder),
    "Generate": (
        generating.generate,
        generating.variations,
        generating.interpolate,
        generating.edit,
        generating.inpaint,
        generating.upscale,
        serving.serve,
    ),
    "Prepare data": (check.check, check.pack),
    "Evaluate": (models.evaluate, models.report, models.inspect),
    "Move models": (models.import_, models.export),
}

app = typer.Typer(
    help="DALL-E 2 (unCLIP): from captioned images to a text-to-image model.",
    epilog="With a folder of your own images, start with check, then run, then generate.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for panel, commands in _GROUPS.items():
    for command in commands:
        app.command(command.__name__.rstrip("_"), rich_help_panel=panel)(command)

dream_app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
dream_app.command()(generating.dream)


def main(arguments: list[str] | None = None) -> None:
    _run(app, "dalle2-train", arguments)


def dream(arguments: list[str] | None = None) -> None:
    _run(dream_app, "dream", arguments)


def _run(commands: typer.Typer, name: str, arguments: list[str] | None) -> None:
    try:
        check_siblings()
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: complain(f"Warning: {message}")
            # In standalone mode Typer reports a wrong flag itself, which every process would repeat.
            sys.exit(commands(arguments, prog_name=name, standalone_mode=launcher_folder() is None))
    except UsageError as error:  # type: ignore[misc]
        _fail(error.format_message())
    except InputError as error:
        _fail(str(error))
    except OSError as error:
        _fail(f"{error}. Check the path, its permissions and the free space; what was saved is intact.")
    except Interrupted as stop:
        complain(str(stop))
        sys.exit(stop.exit_status)


def _fail(message: str) -> NoReturn:
    complain(f"Error: {message}")
    sys.exit(2)
