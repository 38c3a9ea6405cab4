"""From a request to a job that every process shares. A new folder is made once nothing is left to refuse."""

import os
import shutil
from collections.abc import Sequence
from contextlib import ExitStack

from accelerate import Accelerator

from dalle2_data import Source
from diffusion_core.errors import InputError

from ...engine import ranks
from ...engine.checkpoints.remote import check_place
from ...engine.config import Precision
from ...engine.hardware import make_accelerator
from ...engine.trackers.tracker import open_tracker
from ...evaluation.availability import available_metrics
from ..data import splits
from ..folder import RunFolder
from ..planning.hardware import Hardware
from ..planning.plan import Plan, make_plan
from ..planning.request import Models, Request
from .introduction import introduction
from .job import Job


def start_job(
    request: Request, source: Source, folder: RunFolder, notices: Sequence[str], stack: ExitStack
) -> Job:
    """`stack` gets the folder's lock and the tracker."""
    hardware = Hardware.of(make_accelerator(device=request.device))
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
        elif not plan.begun:
            _remove_inherited(folder)
        folder.write(plan.config, request.data, source.fingerprint)
        for part, model in inherited.items():
            model.save_pretrained(folder.path / part)

    plan = ranks.on_main(plan_for_all)
    if any(ranks.gather([source.fingerprint != plan.data_fingerprint])):
        raise InputError(f"{request.data} differs between the machines. Give all of them the same data.")
    train, held_out = splits(source, plan.config.data)
    _, metrics_left_out = available_metrics(plan.config.evaluation)
    for place in plan.config.checkpoints.copy_to:
        check_place(place)
    accelerator = accelerator_for(plan.config.precision, request.device)
    tracker = stack.enter_context(open_tracker(plan.config.tracker, folder.path, accelerator))
    ranks.on_main(write)
    ranks.see_files(folder.path, [folder.record_file])
    job = Job(plan, folder, train, held_out, accelerator, tracker)
    job.see_models()
    job.say("\n".join([*notices, *introduction(job, source), *metrics_left_out]))
    return job


def accelerator_for(precision: Precision, device: str | None) -> Accelerator:
    """`accelerate launch --mixed_precision` decides where the run does not."""
    launched: dict[str | None, Precision] = {"fp16": "fp16", "bf16": "bf16"}
    if precision == "auto":
        precision = launched.get(os.environ.get("ACCELERATE_MIXED_PRECISION"), "auto")
    return make_accelerator(precision, device)


def _remove_inherited(folder: RunFolder) -> None:
    """An earlier command copied models in, and stopped before it had trained anything."""
    config = folder.config
    copies = [folder.prior, folder.decoder] if config.init_from else []
    if config.clip and config.clip.pretrained:
        copies.append(folder.clip)
    for copy in copies:
        shutil.rmtree(copy, ignore_errors=True)
