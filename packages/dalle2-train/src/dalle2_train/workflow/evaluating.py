"""Evaluating a stored run again, as `dalle2-train evaluate` does."""

from collections.abc import Sequence
from pathlib import Path

from diffusion_core.errors import InputError

from ..evaluation.config import EvaluationConfig
from ..evaluation.record import Evaluation
from ..layout import is_run, parts_in
from .data import evaluation_splits
from .folder import RunFolder
from .planning.parsing import with_assignments


def evaluate_again(
    run: Path, data: str | None, sets: Sequence[str], online: bool, device: str | None
) -> Evaluation | None:
    """Only the main process gets the result. `sets` are KEY=VALUE changes to the run's evaluation config."""
    if not (is_run(run) or parts_in(run)):
        raise InputError(f"{run} holds no run. Give a folder that `dalle2-train run --out` wrote.")
    folder = RunFolder(run)
    stored = folder.config.evaluation if folder.exists else EvaluationConfig()
    config = with_assignments(stored, "evaluation", sets)
    train, held_out = evaluation_splits(folder, data)

    # These import torch, so they wait until the arguments have been checked.
    from ..engine.runtime import make_runtime
    from .run import evaluate

    runtime = make_runtime("fp32", device)
    if train is None:
        runtime.print(f"All of {data} counts as held out: it is not the data that this folder records.")
    evaluation = evaluate(run, train, held_out, config, runtime, online=online)
    return evaluation if runtime.is_main_process else None
