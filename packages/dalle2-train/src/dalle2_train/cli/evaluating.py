"""The commands that say how a run is doing."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, echo

from diffusion_core.errors import InputError

if TYPE_CHECKING:
    from dalle2_data import Source

    from ..run.folder import RunFolder


def evaluate(
    run: Annotated[Path, Argument(help="A run's folder; or, with --data, an export or an import.")],
    data: Annotated[
        str | None, Option(help="The run's data if it has moved, or other data to test on.")
    ] = None,
    sets: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="One option, as evaluation.dinov2=facebook/dinov2-small."),
    ] = None,
    online: Annotated[bool, Option(help="Also score the weights that are not averaged.")] = True,
    device: Annotated[str | None, Option(help="Such as cpu or cuda; by default the best there is.")] = None,
) -> None:
    """Score each finished stage on held-out data, say which is weak, and renew the report."""
    from ..evaluation.config import EvaluationConfig
    from ..layout import PARTS, holds, is_run
    from ..run.folder import RunFolder
    from ..run.planning.settings import merged, parse_assignment

    if not (is_run(run) or any(holds(run, part) for part in PARTS)):
        raise InputError(f"{run} holds no run. Give a folder that `dalle2-train run --out` wrote.")
    folder = RunFolder(run)
    stored = folder.config.evaluation if folder.exists else EvaluationConfig()
    changes = [parse_assignment(text.removeprefix("evaluation.")) for text in sets or ()]
    config = EvaluationConfig(**merged(stored.model_dump(), {"online": online}, *changes))
    train, held_out = _splits(folder, data)

    from ..engine import make_accelerator
    from ..evaluation.run import evaluate_run
    from ..report import write_report
    from ..report.text import describe
    from ..run.training.machine_errors import explained

    accelerator = make_accelerator(folder.config.precision if folder.exists else "auto", device)
    if train is None:
        accelerator.print(f"All of {data} counts as held out: it is not the data that this folder records.")
    with explained("The evaluation", "evaluation.batch_size", config.batch_size):
        evaluation = evaluate_run(run, held_out, config, accelerator, train=train)
    if accelerator.is_main_process:
        echo("\n".join(describe(run, evaluation)))
        echo(f"The report is {write_report(run)}.")


def report(run: Annotated[Path, Argument(help="A run's folder, finished or not.")]) -> None:
    """Write the run's report, one HTML file, from what the folder holds so far."""
    from ..report import write_report

    echo(f"The report is {write_report(run)}.")


def _splits(folder: "RunFolder", data: str | None) -> tuple["Source | None", "Source"]:
    """The training data, if this is it, and the data to score."""
    from ..run.data import open_data, reopen, splits

    if data is not None:
        source = open_data(data, folder.config.data if folder.exists else None)
        if folder.exists and source.fingerprint == folder.record["data_fingerprint"]:
            return splits(source, folder.config.data)
        return None, source
    if not folder.exists:
        raise InputError(f"{folder.path} does not record its data. Give some with --data.")
    try:
        return reopen(folder)
    except InputError as error:
        raise InputError(f"Cannot reopen the run's data, so give it with --data. ({error})") from error
