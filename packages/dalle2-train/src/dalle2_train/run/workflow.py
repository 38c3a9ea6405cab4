"""One command's work: prepare, then each stage in turn, then the evaluation and the report."""

import os
import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from dalle2_clip_adapters import load_clip
from dalle2_data import Source
from diffusion_core.errors import InputError

from .. import layout
from ..checkpoints import CheckpointFolder
from ..checkpoints.copier import Copier
from ..checkpoints.remote import check_place
from ..drawing.config import PIPELINE_FILE, write_pipeline
from ..engine import Precision, make_accelerator, ranks
from ..evaluation.availability import available_metrics
from ..evaluation.run import evaluate_run
from ..report import write_report
from ..report.diagnosis import diagnose, summary
from ..trackers import open_tracker
from .config import RunConfig
from .data import check_same_data, splits
from .folder import RunFolder
from .memory import keep_freed_memory
from .planning.plan import Preparation, prepare
from .planning.request import Request
from .training.batch_embeddings import Conditions
from .training.embedding import embed_once
from .training.job import Job
from .training.machine_errors import explained
from .training.stages import train_clip, train_prior, train_unet, train_vqgan


def train(request: Request, source: Source, folder: RunFolder, notices: Sequence[str] = ()) -> bool:
    """Train what `request` asks for, going on from whatever `folder` holds. True in the main process."""
    keep_freed_memory()
    with ExitStack() as stack:
        job = _begin(request, source, folder, notices, stack)
        _train_stages(job)
        if source.problems:
            job.say(f"The data had {len(source.problems):,} problems; `dalle2-train check` lists them.")
        # The main process alone looks, so that all take the same turn.
        parts = ranks.on_main(lambda: {part for part in layout.PARTS if layout.holds(folder.path, part)})
        if parts - {layout.CLIP}:
            ranks.on_main(lambda: write_pipeline(folder.path, job.config.drawing))
            ranks.see_files(folder.path, [folder.path / PIPELINE_FILE])
        job.say("Evaluating, and writing the report.")
        if parts:
            options = job.config.evaluation
            with explained("The evaluation", "evaluation.batch_size", options.batch_size):
                found = evaluate_run(folder.path, job.held_out, options, job.accelerator, train=job.train)
            job.say(summary(diagnose(found.scores["ema"]))[1])
        ranks.on_main(lambda: write_report(folder.path))
        if job.accelerator.is_main_process:
            _copy_what_is_missing(job)
    return job.accelerator.is_main_process


def embed(
    source: Source, data: str, folder: RunFolder, clip_name: str | None, workers: int, device: str | None
) -> Path | None:
    """Embed into a run, with its CLIP, or into a folder of their own. The main process gets the place."""
    accelerator, place = make_accelerator(device=device), folder.path if clip_name else folder.embeddings
    with ExitStack() as stack:
        if not clip_name:
            check_same_data(folder, source, data)
            if not layout.holds(folder.path, layout.CLIP):
                raise InputError(
                    f"{folder.path} has no finished CLIP to embed with. Train one with `dalle2-train clip`, "
                    "or give --clip and a new folder."
                )
            ranks.on_main(lambda: stack.enter_context(folder.locked()))
        clip = load_clip(clip_name or folder.clip).to(accelerator.device)
        embed_once(source, clip, place, accelerator, workers)
    return place if accelerator.is_main_process else None


def _begin(
    request: Request, source: Source, folder: RunFolder, notices: Sequence[str], stack: ExitStack
) -> Job:
    """The main process plans for all. A new folder is made only once nothing is left to refuse."""
    prepared: list[Preparation] = []
    resuming = folder.exists

    def plan() -> tuple[RunConfig, list[str], str]:
        if resuming:
            stack.enter_context(folder.locked())
        prepared.append(prepare(request, source, folder, accelerator))
        return prepared[0].config, prepared[0].stages, source.fingerprint

    def write() -> None:
        if not resuming:
            stack.enter_context(folder.locked())
            if folder.exists:
                raise InputError(f"Another run has just used {folder.path}. Give another --out.")
        inherited = prepared.pop().inherited
        if resuming and inherited is not None:
            _forget_copies(folder)
        folder.write(config, request.data, source.fingerprint)
        for part, model in (inherited or {}).items():
            model.save_pretrained(folder.path / part)

    accelerator = make_accelerator(device=request.device)
    config, stages, fingerprint = ranks.on_main(plan)
    if ranks.total(source.fingerprint != fingerprint) != [0]:
        raise InputError(f"{request.data} differs between the machines. Give all of them the same data.")
    train, held_out = splits(source, config.data)
    _, left_out = available_metrics(config.evaluation)
    for place in config.checkpoints.copy_to:
        check_place(place)
    accelerator = make_accelerator(_precision(config), request.device)
    tracker = stack.enter_context(open_tracker(config.tracker, folder.path, accelerator))
    ranks.on_main(write)
    ranks.see_files(folder.path, [folder.record_file])
    job = Job(config, folder, train, held_out, stages, accelerator, tracker)
    job.see_models()
    job.say("\n".join([*notices, *_introduction(job, source), *left_out]))
    return job


def _copy_what_is_missing(job: Job) -> None:
    """A stage's last upload may have failed or been cut off, or `copy_to` may be new."""
    copier = Copier(job.config.checkpoints.copy_to)
    for stage in job.folder.finished:
        copier.send(stage, CheckpointFolder(job.folder.checkpoints / stage))
    copier.wait()


def _forget_copies(folder: RunFolder) -> None:
    """An earlier command copied models in, and stopped before it had trained anything."""
    config = folder.config
    copies = [folder.clip] if config.clip and config.clip.pretrained else []
    for copy in copies + ([folder.prior, folder.decoder] if config.init_from else []):
        shutil.rmtree(copy, ignore_errors=True)


def _precision(config: RunConfig) -> Precision:
    """`accelerate launch --mixed_precision` decides where the run does not."""
    launched: dict[str | None, Precision] = {"fp16": "fp16", "bf16": "bf16"}
    wanted = launched.get(os.environ.get("ACCELERATE_MIXED_PRECISION"), "auto")
    return wanted if config.precision == "auto" else config.precision


def _train_stages(job: Job) -> None:
    config, folder = job.config, job.folder
    # What later stages were built on must not move under them.
    begun = ranks.on_main(lambda: folder.begun)
    dependants = {"clip": begun - {"clip", "vqgan"}, "vqgan": {stage for stage in begun if "unet" in stage}}

    def needs(stage: str) -> bool:
        if stage in job.stages and dependants.get(stage):
            job.say(f"{stage}: stays as it is, because later stages are built on it.")
            return False
        return job.needs(stage)

    if config.clip and needs("clip"):
        train_clip(job, config.clip)
    conditions = _conditions(job) if set(job.stages) - {"clip", "vqgan"} else Conditions(None)
    if config.prior and needs("prior"):
        train_prior(job, config.prior, conditions)
    if config.vqgan and needs("vqgan"):
        train_vqgan(job, config.vqgan)
    for number in range(1, len(config.decoder.train) + 1) if config.decoder else ():
        if config.decoder and needs(f"unet{number}"):
            train_unet(job, config.decoder, conditions, number)


def _conditions(job: Job) -> Conditions:
    data = job.config.data
    if job.config.clip is None:
        return Conditions(None)
    clip = load_clip(job.folder.clip).to(job.accelerator.device)
    if data.embeddings != "once":
        return Conditions(clip, on_the_fly=data.embeddings == "on_the_fly")
    embed_once(
        job.train, clip, job.folder.embeddings, job.accelerator, data.workers, job.config.tracker.console
    )
    return Conditions(clip, job.folder.embeddings)


def _introduction(job: Job, source: Source) -> list[str]:
    config, accelerator = job.config, job.accelerator
    if config.minutes:
        limit = f"{config.minutes:g} minutes"
    else:
        limit = " + ".join(f"{job.budget(stage).steps:,}" for stage in job.stages) + " steps"
    precision = accelerator.mixed_precision.replace("no", "fp32")
    lines = [
        f"Data: {source.describe()}; {job.held_out.count:,} held out.",
        f"Plan: {', '.join(job.stages)}; preset {config.preset}; {limit}; "
        f"{accelerator.num_processes} x {accelerator.device.type} in {precision}.",
    ]
    if source.has_image_embed and config.data.embeddings != "stored":
        lines.append(
            "The data's own embeddings are not used. To use them, give --clip the CLIP that made them."
        )
    if config.decoder:
        sizes = " to ".join("{}x{}".format(*stage.size) for stage in config.decoder.model.stages)
        lines.append(f"Pictures: {sizes}.")
        if config.decoder.model.unconditional:
            cause = "The" if source.has_captions else "There are no captions, so the"
            lines.append(f"{cause} decoder is unconditional: it draws without prompts.")
        elif not (config.clip and (config.prior or layout.holds(job.folder.path, layout.PRIOR))):
            lines.append(
                "Without a CLIP and a prior, this run draws from image embeddings, not from prompts."
            )
    elif not source.has_images:
        lines.append("There are no pictures, so only the prior is trained.")
    return lines
