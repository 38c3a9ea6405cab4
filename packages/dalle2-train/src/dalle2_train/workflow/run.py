"""`train`, and the work of the commands that train and embed. Under a launcher, every process calls these."""

import shutil
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from dalle2_clip_adapters import load_clip, save_clip
from dalle2_data import Source
from diffusion_core.clip import Clip
from diffusion_core.errors import ConfigError, InputError, unknown_name
from diffusion_core.files import PathLike
from diffusion_core.seeds import seeded

from ..engine import ranks
from ..engine.checkpoints.folder import CheckpointFolder
from ..engine.checkpoints.remote import Copier, check_place
from ..engine.errors import Interrupted
from ..engine.runtime import Runtime, make_runtime
from ..engine.trackers import open_tracker
from ..evaluation.networks import available_metrics
from ..evaluation.report.page import conclusion, write_report
from ..evaluation.run import evaluate_run
from ..layout import CLIP, DECODER, holds, parts_in
from ..pipeline.config import PIPELINE_FILE, write_pipeline
from ..pipeline.dalle2 import DALLE2
from ..stages.session import Embedder, Session
from .distilling import cut_prior_steps
from .folder import RunFolder, check_same_data
from .plan import Plan, make_plan
from .repair import set_aside
from .request import Models, Overrides, Request, make_request
from .resolving import Hardware
from .runner import Runner, explained
from .tuning import prepare_tuning


def train(
    data: Any,
    out: PathLike,
    *,
    minutes: float | None = None,
    steps: int | None = None,
    preset: str | None = None,
    config: PathLike | Mapping[str, Any] | None = None,
    set: Overrides | None = None,
    seed: int | None = None,
    image_size: int | tuple[int, int] | str | None = None,
    clip: PathLike | Clip | None = None,
    from_: PathLike | None = None,
    prior: PathLike | None = None,
    lora: int | None = None,
    preserve: bool | None = None,
    vae: PathLike | None = None,
    unet: int | Sequence[int] | None = None,
    captions: str | None = None,
    image_column: str | None = None,
    caption_column: str | None = None,
    split: str | None = None,
    first_line: bool = False,
    fit: str | None = None,
    precision: str | None = None,
    compile: bool | None = None,
    shard: bool | None = None,
    device: torch.device | str | None = None,
    classes: Sequence[type] = (),
    **unknown: Any,
) -> DALLE2 | None:
    """Trains into the folder `out` as `dalle2-train run` does. The same call again resumes.

    `data` is a path or URL, a map-style data set of (image, caption), a Hugging Face data set or a
    webdataset pipeline. The keywords are the command's flags, and `from_` is `--from`. `config` may also be
    a mapping, `set` is a mapping with dotted keys or KEY=VALUE strings, and `clip` may also be an adapter.
    `classes` holds your own networks, which an option then selects by its `kind`:

        train(data, out="run", classes=[DiT], set={"decoder.model.unets.kind": "dit"})

    Returns the trained pipeline on the training device, or None if the run has no finished decoder.
    """
    given, keywords = dict(locals()), train.__kwdefaults__ or {}
    if unknown:
        hint = 'Options without a flag go in set, as in set={"decoder.train.batch_size": 16}.'
        raise ConfigError(f"train got an {unknown_name('option', min(unknown), keywords)} {hint}")
    request = make_request("run", data, **{name: given[name] for name in keywords})
    folder, device = RunFolder(Path(out).expanduser()), make_runtime(device=device).device
    folder.check_usable()
    # A user's data set or network may draw random numbers. The caller's generators must not move.
    with seeded(0, device):
        try:
            execute(request, request.open_data(folder), folder)
        except Interrupted as stop:
            # Neither is an `Exception`, so a loop over runs that catches those stops too.
            ending = KeyboardInterrupt if stop.exit_status == 128 + signal.SIGINT else SystemExit
            raise ending(str(stop)) from None
        if not ranks.on_main(lambda: holds(folder.path, DECODER)):
            return None
        return DALLE2.from_pretrained(folder.path, clip=request.clip, classes=classes).to(device)


def execute(
    request: Request,
    source: Source,
    folder: RunFolder,
    notices: Sequence[str] = (),
    on_start: Callable[[Runtime], None] = lambda _: None,
) -> bool:
    """Trains what `request` asks for, resuming whatever `folder` holds. True in the main process."""
    with ExitStack() as stack:
        runner = _start(request, source, folder, notices, stack)
        on_start(runner.session.runtime)
        if not ranks.on_main(lambda: bool(folder.begun)):
            prepare_tuning(runner.session, runner.say)
        runner.train_stages()
        cut_prior_steps(runner.session, runner.say)
        if source.problems:
            runner.say(f"Problems in the data: {len(source.problems):,}. `dalle2-train check` lists them.")
        _evaluate_and_report(runner)
        if is_main := runner.session.runtime.is_main_process:
            # A stage's last upload may have failed or been cut off, or `copy_to` may be new.
            copier = Copier(runner.plan.config.checkpoints.copy_to)
            for stage in runner.session.finished:
                copier.send(stage, CheckpointFolder(folder.checkpoints / stage))
            copier.wait()
    runner.say(f"\nThe report is {folder.path / 'report.html'}.")
    return is_main


def embed(request: Request, source: Source, folder: RunFolder, workers: int | None) -> Path | None:
    """Embeds into a run with its CLIP, or into a plain folder. The main process gets the place."""
    clip, precision, place = request.get("clip.pretrained"), request.get("precision"), folder.path
    if folder.exists:
        check_same_data(folder, source, request.place)
        if not holds(folder.path, CLIP):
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
    parts = ranks.on_main(lambda: parts_in(run))
    if parts - {CLIP}:
        ranks.on_main(lambda: write_pipeline(run, config.drawing))
        ranks.see_files(run, [run / PIPELINE_FILE])
    runner.say("Evaluating, and writing the report.")
    if parts:
        own: dict[str, Any] = {"train": session.train, "classes": session.classes, "clip": session.clip}
        with explained("The evaluation", "evaluation.batch_size", config.evaluation.batch_size):
            evaluate_run(run, runner.held_out, config.evaluation, session.runtime, **own)
        runner.say(ranks.on_main(lambda: conclusion(run)))
    ranks.on_main(lambda: write_report(run))


def _start(
    request: Request, source: Source, folder: RunFolder, notices: Sequence[str], stack: ExitStack
) -> Runner:
    """A new folder is made only once nothing is left to refuse. `stack` gets its lock and the tracker."""
    hardware = Hardware.of(make_runtime(device=request.device))
    existed = folder.exists
    inherited: Models = {}  # In the main process only.

    def plan_for_all() -> Plan:
        if existed:
            stack.enter_context(folder.locked())
        plan, models = make_plan(request, source, folder, hardware)
        inherited.update(models)
        return plan

    def write() -> None:
        if not existed:
            stack.enter_context(folder.locked())
            if folder.exists:
                raise InputError(f"Another run has just used {folder.path}. Give another --out.")
        elif not folder.begun:
            # An earlier command may have copied models in, and stopped before it had trained anything.
            for copy in folder.models():
                if folder.config.init_from or getattr(folder.config.specs.get(copy.name), "pretrained", None):
                    shutil.rmtree(copy)
        folder.write(plan.config, request.place, source.fingerprint, plan.inherited)
        for repair in plan.repairs:
            set_aside(folder, repair)
        if CLIP in inherited:
            save_clip(inherited.pop(CLIP), folder.clip, refer="hub")
        for name, model in inherited.items():
            is_whole = name not in plan.config.specs or not plan.config.specs[name].extends(model.config)
            model.save_pretrained((folder.path if is_whole else folder.checkpoints) / name, refer="hub")

    plan = ranks.on_main(plan_for_all)
    config = plan.config
    if len({*ranks.gather([source.fingerprint])}) > 1:
        raise InputError("The data differs between the processes. Give all of them the same data.")
    train, held_out = config.data.splits(source)
    _, metrics_left_out = available_metrics(config.evaluation)
    for place in config.checkpoints.copy_to:
        check_place(place)
    # Unless the options decide whether to compile, `accelerate launch` does.
    compiles = config.compile if config.compile or request.get("compile") is not None else None
    runtime = make_runtime(config.precision, request.device, compiles)
    runtime.shards = plan.shards
    tracker = stack.enter_context(open_tracker(config.tracker, folder.path, runtime, held_out.count > 0))
    ranks.on_main(write)
    ranks.see_files(folder.path, [folder.record_file])
    finished = dict(plan.finished)
    session = Session(
        config, folder.path, train, runtime, finished, request.classes, request.clip, plan.inherited
    )
    runner = Runner(plan, session, folder, held_out, tracker)
    runner.see_models()
    runner.say("\n".join([*notices, *_introduction(runner, source), *metrics_left_out]))
    return runner


def _introduction(runner: Runner, source: Source) -> Iterator[str]:
    config, stages, runtime = runner.plan.config, runner.plan.stages, runner.session.runtime
    if config.minutes:
        limit = "1 minute" if config.minutes == 1 else f"{config.minutes:g} minutes"
    else:
        limit = " + ".join(f"{runner.budget(stage).steps:,}" for stage in stages) + " steps"
    yield f"Data: {source}; {runner.held_out.count:,} held out."
    yield (
        f"Plan: {', '.join(stages)}; preset {config.preset}; {limit}; "
        f"{runtime.num_processes} x {runtime.device.type} in {runtime.precision}."
    )
    if runtime.shards > 1:
        yield f"Each model is sharded over {runtime.shards} processes."
    elif config.shard:
        yield "Nothing is sharded, because no process has another to share a model with."
    if source.has_image_embed and config.data.embeddings != "stored":
        yield "The data's own embeddings are not used. To use them, give --clip the CLIP that made them."
    yield from runner.plan.notes
    if not source.has_images:
        yield "There are no images, so only the prior is trained."
    for spec in config.specs.values():
        yield from spec.notes(runner.session)
