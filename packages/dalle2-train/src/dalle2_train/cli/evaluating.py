"""The commands that say how a run is doing."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from diffusion_core.errors import InputError

from .flags import Device, set_flag


def evaluate(
    run: Annotated[Path, Argument(help="A run's folder; or, with --data, an export or an import.")],
    data: Annotated[
        str | None, Option(help="The run's data if it has moved, or other data to test on.")
    ] = None,
    sets: Annotated[list[str] | None, set_flag("evaluation.dinov2=facebook/dinov2-small")] = None,
    no_online: Annotated[bool, Option("--no-online", help="Score only the averaged weights.")] = False,
    device: Device = None,
) -> None:
    """Score each finished stage on held-out data, say which is weak, and renew the report."""
    from ..evaluation.config import EvaluationConfig
    from ..layout import is_run, parts_in
    from ..workflow.data import evaluation_splits
    from ..workflow.folder import RunFolder
    from ..workflow.planning.parsing import with_assignments

    if not (is_run(run) or parts_in(run)):
        raise InputError(f"{run} holds no run. Give a folder that `dalle2-train run --out` wrote.")
    folder = RunFolder(run)
    stored = folder.config.evaluation if folder.exists else EvaluationConfig()
    config = with_assignments(stored, "evaluation", sets or ())
    train, held_out = evaluation_splits(folder, data)

    from ..evaluation.report.text import describe
    from ..workflow import run as workflow
    from ..workflow.training.start import accelerator_for

    accelerator = accelerator_for(folder.config.precision if folder.exists else "auto", device)
    if train is None:
        accelerator.print(f"All of {data} counts as held out: it is not the data that this folder records.")
    evaluation = workflow.evaluate(run, train, held_out, config, accelerator, online=not no_online)
    if accelerator.is_main_process:
        echo("\n".join(describe(run, evaluation)))
        report(run)


def report(run: Annotated[Path, Argument(help="A run's folder, finished or not.")]) -> None:
    """Write the run's report, one HTML file, from what the folder holds so far."""
    from ..evaluation.report.page import write_report

    echo(f"The report is {write_report(run)}.")
