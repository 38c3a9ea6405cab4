"""The work of the commands that train and embed. Under a launcher, every process calls these."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from dalle2_clip_adapters import load_clip
from dalle2_data import Source
from diffusion_core.errors import InputError

from .. import layout
from ..engine import ranks
from ..engine.checkpoints.copier import Copier
from ..engine.checkpoints.folder import CheckpointFolder
from ..engine.runtime import make_runtime
from ..evaluation.report.diagnosis import diagnose, summary
from ..evaluation.report.page import write_report
from ..evaluation.run import evaluate_run
from ..pipeline.config import PIPELINE_FILE, write_pipeline
from ..stages.embedding import Embedder
from .data import check_same_data
from .folder import RunFolder
from .planning.hardware import Hardware
from .planning.request import Request
from .training.machine_errors import explained
from .training.runner import Runner
from .training.start import start


def execute(request: Request, source: Source, folder: RunFolder, notices: Sequence[str] = ()) -> bool:
    """Trains what `request` asks for, resuming whatever `folder` holds. True in the main process."""
    with ExitStack() as stack:
        runner = start(request, source, folder, notices, stack)
        runner.train_stages()
        if source.problems:
            runner.say(f"Problems in the data: {len(source.problems):,}. `dalle2-train check` lists them.")
        _evaluate_and_report(runner)
        if is_main := runner.session.runtime.is_main_process:
            _copy_what_is_missing(runner)
    runner.say(f"\nThe report is {folder.path / 'report.html'}.")
    return is_main


def embed(request: Request, source: Source, folder: RunFolder, workers: int | None) -> Path | None:
    """Embeds into a run with its CLIP, or into a plain folder. The main process gets the place."""
    clip, precision, place = request.get("clip.pretrained"), request.get("precision"), folder.path
    if folder.exists:
        check_same_data(folder, source, request.place)
        if not layout.holds(folder.path, layout.CLIP):
            raise InputError(
                f"{folder.path} has no finished CLIP to embed with. Train one with `dalle2-train clip`, "
                "or give --clip and a new folder."
            )
        clip, place = folder.clip, folder.embeddings
        precision = precision or folder.config.precision
    runtime = make_runtime(precision or "auto", request.device)
    if workers is None:
        workers = folder.config.data.workers if folder.exists else Hardware.of(runtime).workers
    with ExitStack() as stack:
        if folder.exists:
            ranks.on_main(lambda: stack.enter_context(folder.locked()))
        Embedder(load_clip(clip), runtime).write(source, place, workers)
    return place if runtime.is_main_process else None


def _evaluate_and_report(runner: Runner) -> None:
    session = runner.session
    run, config = session.folder, session.config
    parts = ranks.on_main(lambda: layout.parts_in(run))
    if parts - {layout.CLIP}:
        ranks.on_main(lambda: write_pipeline(run, config.drawing))
        ranks.see_files(run, [run / PIPELINE_FILE])
    runner.say("Evaluating, and writing the report.")
    if parts:
        own: dict[str, Any] = {"train": session.train, "classes": session.classes, "clip": session.clip}
        with explained("The evaluation", "evaluation.batch_size", config.evaluation.batch_size):
            evaluation = evaluate_run(run, runner.held_out, config.evaluation, session.runtime, **own)
        runner.say(summary(diagnose(evaluation.scores["ema"]))[1])
    ranks.on_main(lambda: write_report(run))


def _copy_what_is_missing(runner: Runner) -> None:
    """A stage's last upload may have failed or been cut off, or `copy_to` may be new."""
    copier = Copier(runner.plan.config.checkpoints.copy_to)
    for stage in runner.session.finished:
        copier.send(stage, CheckpointFolder(runner.folder.checkpoints / stage))
    copier.wait()
