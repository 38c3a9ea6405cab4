"""The work of the commands that train, embed and evaluate. Every process of a job calls these."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from accelerate import Accelerator

from dalle2_data import Source
from diffusion_core.errors import InputError

from .. import layout
from ..engine import ranks
from ..engine.checkpoints.copier import Copier
from ..engine.checkpoints.folder import CheckpointFolder
from ..evaluation.config import EvaluationConfig
from ..evaluation.record import Evaluation
from ..evaluation.report.diagnosis import diagnose, summary
from ..evaluation.report.page import write_report
from ..evaluation.run import evaluate_run
from ..pipeline.config import PIPELINE_FILE, write_pipeline
from .data import check_same_data
from .folder import RunFolder
from .planning.hardware import Hardware
from .planning.request import Request
from .training.embedding import Embedder
from .training.job import Job
from .training.machine_errors import explained
from .training.stages import train_stages
from .training.start import accelerator_for, start_job


def train(request: Request, source: Source, folder: RunFolder, notices: Sequence[str] = ()) -> bool:
    """Train what `request` asks for, going on from whatever `folder` holds. True in the main process."""
    with ExitStack() as stack:
        job = start_job(request, source, folder, notices, stack)
        train_stages(job)
        if source.problems:
            job.say(f"Problems in the data: {len(source.problems):,}. `dalle2-train check` lists them.")
        _evaluate_and_report(job)
        if job.accelerator.is_main_process:
            _copy_what_is_missing(job)
    return job.accelerator.is_main_process


def embed(request: Request, source: Source, folder: RunFolder, workers: int | None) -> Path | None:
    """Into a run with its CLIP, or into a plain folder with another. The main process gets the place."""
    clip, precision, place = request.get("clip.pretrained"), request.get("precision"), folder.path
    if folder.exists:
        check_same_data(folder, source, request.data)
        if not layout.holds(folder.path, layout.CLIP):
            raise InputError(
                f"{folder.path} has no finished CLIP to embed with. Train one with `dalle2-train clip`, "
                "or give --clip and a new folder."
            )
        clip, place = folder.clip, folder.embeddings
        precision = precision or folder.config.precision
    accelerator = accelerator_for(precision or "auto", request.device)
    if workers is None:
        workers = folder.config.data.workers if folder.exists else Hardware.of(accelerator).workers
    with ExitStack() as stack:
        if folder.exists:
            ranks.on_main(lambda: stack.enter_context(folder.locked()))
        Embedder.load(clip, accelerator).write(source, place, workers)
    return place if accelerator.is_main_process else None


def evaluate(
    run: Path,
    train: Source | None,
    held_out: Source,
    config: EvaluationConfig,
    accelerator: Accelerator,
    online: bool = False,
) -> Evaluation:
    with explained("The evaluation", "evaluation.batch_size", config.batch_size):
        return evaluate_run(run, held_out, config, accelerator, train=train, online=online)


def _evaluate_and_report(job: Job) -> None:
    run = job.folder.path
    parts = ranks.on_main(lambda: layout.parts_in(run))
    if parts - {layout.CLIP}:
        ranks.on_main(lambda: write_pipeline(run, job.config.drawing))
        ranks.see_files(run, [run / PIPELINE_FILE])
    job.say("Evaluating, and writing the report.")
    if parts:
        evaluation = evaluate(run, job.train, job.held_out, job.config.evaluation, job.accelerator)
        job.say(summary(diagnose(evaluation.scores["ema"]))[1])
    ranks.on_main(lambda: write_report(run))


def _copy_what_is_missing(job: Job) -> None:
    """A stage's last upload may have failed or been cut off, or `copy_to` may be new."""
    copier = Copier(job.config.checkpoints.copy_to)
    for stage in job.finished:
        copier.send(stage, CheckpointFolder(job.folder.checkpoints / stage))
    copier.wait()
