"""Evaluating a stored run again: `dalle2-train evaluate`, and the same in Python."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from diffusion_core.errors import InputError
from diffusion_core.files import PathLike

from ..evaluation.config import EvaluationConfig
from ..evaluation.record import Parts
from ..evaluation.report.page import write_report
from ..layout import is_run, parts_in
from .folder import RunFolder, evaluation_splits

if TYPE_CHECKING:
    import torch

    from diffusion_core.clip import Clip


def stored_config(run: Path) -> EvaluationConfig:
    if not (is_run(run) or parts_in(run)):
        raise InputError(f"{run} holds no run. Give a folder that `dalle2-train run --out` wrote.")
    folder = RunFolder(run)
    return folder.config.evaluation if folder.exists else EvaluationConfig()


def evaluate(
    run: PathLike,
    *,
    data: Any = None,
    online: bool = True,
    device: "torch.device | str | None" = None,
    clip: "Clip | PathLike | None" = None,
    classes: Sequence[type] = (),
    **options: Any,
) -> dict[str, Parts]:
    """Score a run's finished stages, and write its report. Returns the scores by weights, part and metric.

    `data` is anything that `train` takes: the run's own data if that has moved or came from Python, or a
    test set. `options` are those of the run's `evaluation` section, and `online` also scores the weights
    without EMA. `clip` and `classes` are as in `DALLE2.from_pretrained`.
    """
    config = stored_config(Path(run)).replace(**options)
    train, held_out = evaluation_splits(RunFolder(run), data)

    # These import torch, so they wait until the arguments have been checked.
    from ..engine.ranks import on_main
    from ..engine.runtime import make_runtime
    from ..evaluation.run import evaluate_run
    from .runner import explained

    runtime = make_runtime("fp32", device)
    if train is None:
        runtime.print("All of the data counts as held out: it is not the data that this folder records.")
    with explained("The evaluation", "evaluation.batch_size", config.batch_size):
        result = evaluate_run(
            run, held_out, config, runtime, train=train, online=online, clip=clip, classes=classes
        )
    on_main(lambda: write_report(run))
    return result.scores
