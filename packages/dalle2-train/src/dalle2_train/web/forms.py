"""The command line that each of the page's buttons stands for."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from diffusion_core.errors import InputError

from .controls import Controls
from .history import History
from .studio import Command

Values = dict[Any, Any]  # By control: what it holds, or what it should become.


class Form(NamedTuple):
    triggers: list[Any]
    command: Callable[[Values], Command]
    inputs: list[Any]  # Beside the count, the seed, the options and the chosen image.


def forms(ui: Controls, history: History) -> list[Form]:
    def flags(values: Values, *names: str) -> dict[str, object]:
        return {"num": values[ui.count], "seed": values[ui.seed]} | {x: values[ui.options[x]] for x in names}

    def chosen(values: Values) -> Path:
        return history.find(values[ui.chosen_file])

    def draw(values: Values) -> Command:
        given = flags(values, *ui.options) | {"negative": values[ui.negative]}
        return Command("generate", texts(values[ui.prompt]), given)

    def vary(values: Values) -> Command:
        return Command("variations", [chosen(values)], flags(values, "steps"))

    def upscale(values: Values) -> Command:
        return Command("upscale", [chosen(values)], {"seed": values[ui.seed]})

    def edit(values: Values) -> Command:
        arguments = chosen(values), values[ui.source] or "", values[ui.target] or ""
        return Command("edit", arguments, flags(values, "steps") | {"strength": values[ui.strength]})

    def interpolate(values: Values) -> Command:
        if (start := values[ui.start_file]) in (None, "", values[ui.chosen_file]):
            raise InputError("Interpolation needs two images. Start from one, and then choose the other.")
        given = {
            "frames": values[ui.frames],
            "seed": values[ui.seed],
            "steps": values[ui.options["steps"]],
        }
        return Command("interpolate", [history.find(start), chosen(values)], given)

    def inpaint(values: Values) -> Command:
        layers = (values[ui.canvas] or {}).get("layers")
        if not layers or not (mask := layers[0].getchannel("A")).getbbox():
            raise InputError("Nothing is painted yet. Paint over the part that should change.")
        arguments = chosen(values), history.keep(mask), *texts(values[ui.filling])
        return Command(
            "inpaint", arguments, flags(values, "steps", "guidance", "sampler") | {"keep-size": True}
        )

    typed = ui.prompt.submit, ui.negative.submit, ui.seed.submit
    return [
        Form([ui.draw.click, *typed], draw, [ui.prompt, ui.negative]),
        Form([ui.vary.click], vary, []),
        Form([ui.upscale.click], upscale, []),
        Form([ui.edit.click, ui.target.submit], edit, [ui.source, ui.target, ui.strength]),
        Form([ui.interpolate.click], interpolate, [ui.start_file, ui.frames]),
        Form([ui.inpaint.click, ui.filling.submit], inpaint, [ui.canvas, ui.filling]),
    ]


def texts(text: str | None) -> list[str]:
    return [text] if text and text.strip() else []
