"""The commands that evaluate, report on, inspect, import and export stored models."""

import tempfile
import warnings
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from diffusion_core.errors import InputError

from .flags import Device, set_flag
from .messages import say


def evaluate(
    run: Annotated[Path, Argument(help="A run's folder; or, with --data, an export or an import.")],
    data: Annotated[
        str | None, Option(help="The run's data if it has moved, or other data to test on.")
    ] = None,
    sets: Annotated[list[str] | None, set_flag("evaluation.dinov2=facebook/dinov2-small")] = None,
    no_online: Annotated[bool, Option("--no-online", help="Score only the EMA weights.")] = False,
    device: Device = None,
) -> None:
    """Score each finished stage on held-out data, say which is weak, and renew the report."""
    from ..workflow import evaluating
    from ..workflow.config import with_assignments

    config = with_assignments(evaluating.stored_config(run), "evaluation", sets or ())
    evaluating.evaluate(run, data=data, online=not no_online, device=device, **dict(config))

    from ..engine.ranks import on_main
    from ..evaluation.report.page import REPORT_FILE, describe

    on_main(lambda: echo("\n".join([*describe(run), f"The report is {run / REPORT_FILE}."])))


def report(run: Annotated[Path, Argument(help="A run's folder, finished or not.")]) -> None:
    """Write the run's report, one HTML file, from what the folder holds so far."""
    from ..evaluation.report.page import write_report

    echo(f"The report is {write_report(run)}.")


def inspect(path: Annotated[Path, Argument(help="A run, a model's folder or a checkpoint file.")]) -> None:
    """Say what is stored, which versions wrote it and which CLIP it belongs to."""
    from ..workflow.inspection import describe

    for line in describe(path):
        say(line)


def import_(
    file: Annotated[
        Path, Argument(help="A decoder or a prior saved by dalle2-pytorch, or a config of dalle2-laion.")
    ],
    out: Annotated[Path, Option(help="A new folder, or the one that the other model was imported into.")],
    config: Annotated[Path | None, Option(help="Its JSON training config, if the file holds none.")] = None,
    no_ema: Annotated[bool, Option("--no-ema", help="Take the online weights, not the EMA's.")] = False,
    clip: Annotated[
        str | None, Option(help="Its CLIP, by name or folder, in place of what the file holds or names.")
    ] = None,
    unet: Annotated[
        list[int] | None, Option(help="Take only this Unet, counted from 1. A later one extends --out's.")
    ] = None,
) -> None:
    """Convert a checkpoint of dalle2-pytorch, without running anything in it."""
    from ..legacy.importing.folder import import_into
    from .next_step import after_import

    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = lambda message, *_, **__: say(f"Note: {message}")
        written = import_into(out, file, config, use_ema=not no_ema, clip_name=clip, unets=unet or ())
    say(f"Wrote {' and '.join(str(out / part) for part in written)}.")
    say(after_import(out))


def export(
    runs: Annotated[
        list[Path], Argument(help="Runs, finished or not. A part comes from the last that has it.")
    ],
    out: Annotated[Path | None, Option(help="A new or empty folder.")] = None,
    push: Annotated[str | None, Option(metavar="HUB_ID", help="Upload it to this Hub repository.")] = None,
    public: Annotated[bool, Option("--public", help="That repository is public; else private.")] = False,
    best: Annotated[
        bool, Option("--best", help="Take the checkpoints with the lowest validation loss, not the newest.")
    ] = False,
    merge: Annotated[
        bool, Option("--merge", help="Of a LoRA run, write the whole model, not the adapters alone.")
    ] = False,
) -> None:
    """Write the EMA weights and a model card, without anything that only training needs."""
    from ..layout import PARTS, holds
    from ..pipeline import publishing
    from ..pipeline.adapters import LORA
    from ..pipeline.export import export

    if not (out or push):
        raise InputError("Say where the export goes: --out FOLDER, --push HUB_ID or both.")
    if push:
        publishing.check_hub_id(push)
    elif public:
        raise InputError("--public is about a repository on the Hub. Add --push HUB_ID.")
    with tempfile.TemporaryDirectory() as scratch:
        folder = out or Path(scratch, "export")
        for stage, source in export(runs, folder, best=best, merge=merge).items():
            say(f"{stage}: {source}")
        contents = f"{', '.join(part for part in PARTS if holds(folder, part))} and a model card"
        if out:
            say(f"Wrote {contents} to {out}.")
        if out and (lora := out / LORA).is_dir():
            say(f"They name their base and do not copy it; --merge does. {lora} is for peft and diffusers.")
        if push:
            address = publishing.push(folder, push, public)
            say(f"Uploaded {contents} to {address}, which is {'public' if public else 'private'}.")
