"""From a request to a runner in every process. A new folder is made only once nothing is left to refuse."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

from dalle2_clip_adapters import save_clip
from dalle2_data import Source
from diffusion_core.errors import InputError

from ...engine import ranks
from ...engine.checkpoints.remote import check_place
from ...engine.runtime import make_runtime
from ...engine.trackers.tracker import open_tracker
from ...evaluation.availability import available_metrics
from ...layout import CLIP
from ...stages.session import Session
from ..data import splits
from ..folder import RunFolder
from ..planning.hardware import Hardware
from ..planning.plan import Plan, make_plan
from ..planning.request import Models, Request
from .runner import Runner


def start(
    request: Request, source: Source, folder: RunFolder, notices: Sequence[str], stack: ExitStack
) -> Runner:
    """`stack` gets the folder's lock and the tracker."""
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
                shutil.rmtree(copy)
        folder.write(plan.config, request.place, source.fingerprint)
        if CLIP in inherited:
            save_clip(inherited.pop(CLIP), folder.clip)
        for name, model in inherited.items():
            model.save_pretrained(folder.path / name)

    plan = ranks.on_main(plan_for_all)
    config = plan.config
    if any(ranks.gather([source.fingerprint != plan.data_fingerprint])):
        raise InputError("The data differs between the processes. Give all of them the same data.")
    train, held_out = splits(source, config.data)
    _, metrics_left_out = available_metrics(config.evaluation)
    for place in config.checkpoints.copy_to:
        check_place(place)
    # Unless the options decide whether to compile, `accelerate launch` does.
    compiles = config.compile if config.compile or request.get("compile") is not None else None
    runtime = make_runtime(config.precision, request.device, compiles)
    tracker = stack.enter_context(open_tracker(config.tracker, folder.path, runtime))
    ranks.on_main(write)
    ranks.see_files(folder.path, [folder.record_file])
    session = Session(config, folder.path, train, runtime, dict(plan.finished), request.classes, request.clip)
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
    if source.has_image_embed and config.data.embeddings != "stored":
        yield "The data's own embeddings are not used. To use them, give --clip the CLIP that made them."
    for spec in config.specs.values():
        yield from spec.notes(runner.session)
