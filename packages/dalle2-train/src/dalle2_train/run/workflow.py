"""One command's work: prepare, then each stage in turn, then the evaluation and the report."""

from contextlib import ExitStack
from pathlib import Path

from dalle2_clip_adapters import load_clip
from dalle2_data import Source
from diffusion_core.errors import InputError

from ..drawing.config import write_pipeline
from ..engine import make_accelerator, ranks
from ..evaluation.availability import available_metrics
from ..evaluation.run import evaluate_run
from ..report import write_report
from ..report.diagnosis import diagnose, summary
from ..trackers import open_tracker
from .conditions import Conditions, embed_once
from .data import check_same_data, open_data
from .folder import RunFolder
from .job import Job
from .plan import Request
from .preparation import prepare
from .stages import train_clip, train_prior, train_unet, train_vqgan


def train(request: Request, source: Source, data: str, folder: RunFolder, device: str | None = None) -> bool:
    """Train what `request` asks for, going on from whatever `folder` holds. True in the main process."""
    accelerator = make_accelerator(device=device)
    with ExitStack() as stack:

        def lock() -> None:
            stack.enter_context(folder.locked())

        # A new folder is made only once nothing is left to refuse.
        resuming = ranks.on_main(lambda: folder.exists)
        if resuming:
            ranks.on_main(lock)
        config, stages, pretrained = prepare(request, source, data, folder, accelerator)
        splits = source.split(config.data.held_out)
        evaluation, notices = available_metrics(config.evaluation)
        accelerator = make_accelerator(config.precision, device)
        accelerator.wait_for_everyone()
        if not resuming:
            ranks.on_main(lock)
        ranks.on_main(lambda: folder.write(config, data, source.fingerprint))
        if pretrained:
            ranks.on_main(lambda: pretrained.save_pretrained(folder.clip))

        tracker = stack.enter_context(open_tracker(config.tracker, folder.path, accelerator))
        job = Job(config.replace(evaluation=evaluation), folder, *splits, stages, accelerator, tracker)
        job.say("\n".join([*_introduction(job, source.describe()), *notices]))
        _train_stages(job)
        if source.problems:
            job.say(f"The data had {len(source.problems):,} problems; `dalle2-train check` lists them.")
        if folder.prior.exists() or folder.decoder.exists():
            ranks.on_main(lambda: write_pipeline(folder.path, config.drawing))
        job.say("Evaluating, and writing the report.")
        found = evaluate_run(folder.path, job.held_out, config.evaluation, accelerator, train=job.train)
        job.say(summary(diagnose(found.scores["ema"]))[1])
        ranks.on_main(lambda: write_report(folder.path))
    return accelerator.is_main_process


def embed(data: str, out: Path, clip_name: str | None, workers: int, device: str | None) -> Path | None:
    """Embed into a run, with its CLIP, or into a folder of their own. The main process gets the place."""
    source, folder, accelerator = open_data(data), RunFolder(out), make_accelerator(device=device)
    if folder.exists:
        check_same_data(folder, source, data)
    if folder.exists == bool(clip_name):
        raise InputError(
            "Give either a run's folder as --out, to embed with its CLIP, or --clip and a new folder."
        )
    clip = load_clip(clip_name or folder.clip).to(accelerator.device)
    place = folder.embeddings if folder.exists else out
    with ExitStack() as stack:
        if folder.exists:
            ranks.on_main(lambda: stack.enter_context(folder.locked()))
        embed_once(source, clip, place, accelerator, workers)
    return place if accelerator.is_main_process else None


def _train_stages(job: Job) -> None:
    config, folder = job.config, job.folder
    # What later stages were built on must not move under them.
    dependants = {"clip": folder.begun - {"clip", "vqgan"}, "vqgan": {s for s in folder.begun if "unet" in s}}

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
    embed_once(job.train, clip, job.folder.embeddings, job.accelerator, data.workers)
    return Conditions(clip, job.folder.embeddings)


def _introduction(job: Job, data: str) -> list[str]:
    config, accelerator = job.config, job.accelerator
    limit = f"{config.minutes:g} minutes" if config.minutes else f"{config.steps or 'its own'} steps a stage"
    precision = accelerator.mixed_precision.replace("no", "fp32")
    lines = [
        f"Data: {data}; {job.held_out.count:,} held out.",
        f"Plan: {', '.join(job.stages)}; preset {config.preset}; {limit}; "
        f"{accelerator.num_processes} x {accelerator.device.type} in {precision}.",
    ]
    if config.decoder:
        sizes = " to ".join("{}x{}".format(*stage.size) for stage in config.decoder.model.stages)
        lines.append(f"Pictures: {sizes}.")
        if config.decoder.model.unconditional:
            lines.append("There are no captions, so the decoder is unconditional: it draws without prompts.")
        elif not (config.prior and config.clip):
            lines.append(
                "Without captions and a CLIP, this run draws from image embeddings and not from prompts."
            )
    else:
        lines.append("There are no pictures, so only the prior is trained.")
    return lines
