"""The commands that evaluate a run and write its report."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from .flags import Device, set_flag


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
    from ..workflow.planning.settings import with_assignments

    config = with_assignments(evaluating.stored_config(run), "evaluation", sets or ())
    evaluating.evaluate(run, data, online=not no_online, device=device, **dict(config))

    from ..engine.ranks import on_main
    from ..evaluation.report.page import REPORT_FILE
    from ..evaluation.report.text import describe

    on_main(lambda: echo("\n".join([*describe(run), f"The report is {run / REPORT_FILE}."])))


def report(run: Annotated[Path, Argument(help="A run's folder, finished or not.")]) -> None:
    """Write the run's report, one HTML file, from what the folder holds so far."""
    from ..evaluation.report.page import write_report

    echo(f"The report is {write_report(run)}.")
